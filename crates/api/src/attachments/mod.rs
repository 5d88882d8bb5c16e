//! Reads a request's images and documents, within limits on their number, size and time.

mod decoded;
mod fetch;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use data_url::{DataUrl, forgiving_base64};
use encoding_rs::{Encoding, UTF_8};
use reqwest::Url;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};
use trackyard_generation::{Failure, Tile};
use trackyard_media::{Content, Job, PDF, Refusal, TileRequest, Tiling};
use trackyard_service::Charge;

pub use self::decoded::{DecodedFile, document_text};
pub use self::fetch::Fetcher;
use crate::buffer::Buffer;
use crate::error::{ApiError, TOO_LONG};
use crate::guard::Guard;
use crate::request::Allowance;
use crate::text::ImageProcessor;

const MAX_ATTACHMENTS: usize = 128;
/// The limit on the tiles of one request, which travel to a track in one frame.
pub const MAX_TILE_BYTES: usize = 96 << 20;
const MAX_TEXT_BYTES: usize = 4 << 20;
/// The copies of a preview that are charged. A preview is in memory as a file, in base64, in a
/// question and in that question's body.
const PREVIEW_COPIES: usize = 5;
/// The copies of a file's text that are charged. The text is copied into its message and into the
/// template's variables.
const TEXT_COPIES: usize = 3;
/// The most that decoding grows a text. A byte that is part of no character becomes the three of
/// U+FFFD.
const DECODED_BYTES_PER_BYTE: usize = 3;
/// The most decoder processes that run at once.
const DECODERS: usize = 2;
/// The most requests that may fetch, decode or wait for a decoder at once. Each blocks a thread.
/// It is twice the default of `--max-running`, so that one client's full batch turns nobody away.
const READERS: usize = 128;
/// No further file of a request is begun after this much time.
const TIME_LIMIT: Duration = Duration::from_secs(120);
pub const READS_ONLY_TEXT: &str = "this model reads only text";
const GUARD_IS_BLIND: &str = "the safety check cannot see images";
const OVER_LIMIT: &str = "is over the limit on images and files, and the newest ones come first";

/// An image or a file as the client has sent it.
pub struct Attachment<'a> {
    /// The path of the content part that holds the attachment, which errors name.
    pub param: String,
    /// The attachment's URL, or its bytes in bare base64.
    pub source: &'a str,
    pub name: Option<&'a str>,
    pub has_low_detail: bool,
    /// Whether the client has sent it as an image, and not as a file of any kind.
    pub is_image: bool,
    /// Whether the attachment is in the user's unanswered message. Such an attachment is refused if
    /// it cannot be used, and any other becomes a note in the prompt.
    pub is_fresh: bool,
}

/// Fetches and decodes the attachments of all requests.
pub struct AttachmentReader {
    fetcher: Fetcher,
    guard: Option<Arc<Guard>>,
    readers: Semaphore,
    decoders: Semaphore,
}

fn overloaded<T>(_: T) -> ApiError {
    Failure::Overloaded("too many requests have images or documents".into()).into()
}

/// Returns the file's text, if it is a plain text file. Some PDFs are valid UTF-8 too, and so is an
/// error page that was saved as an image, so here the type in a data URL counts.
fn text_in<'a>(file: &'a [u8], source: &str, is_like_pdf: bool) -> Option<Cow<'a, str>> {
    let url = DataUrl::process(source).ok();
    let declared = url.as_ref().map(DataUrl::mime_type);
    let charset =
        declared.and_then(|it| Encoding::for_label(it.get_parameter("charset")?.as_bytes()));
    let (text, _, is_flawed) = charset.unwrap_or(UTF_8).decode(file);
    let is_other = match declared.map(|it| (&*it.type_, &*it.subtype)) {
        Some(("text", _)) => false,
        Some(("image", _) | ("application", "pdf")) => true,
        _ => is_like_pdf,
    };
    (!is_flawed && !is_other && !text.contains('\0')).then_some(text)
}

/// The files, tiles, text and time that the rest of a request's attachments may still use.
struct AttachmentBudget<'a> {
    /// Whether images are left out because the guard cannot check them, though the model sees them.
    withholds_images: bool,
    files: usize,
    tiles: usize,
    /// Whether an image has found too few tiles left. No older image may then take the remainder.
    is_full: bool,
    text_bytes: usize,
    deadline: Instant,
    allowance: &'a Allowance,
}

impl AttachmentBudget<'_> {
    fn check_time(&self, attachment: &Attachment) -> Result<(), ApiError> {
        let complaint = format!("was not reached in {TIME_LIMIT:?}; send fewer files");
        let is_late = Instant::now() > self.deadline || self.allowance.is_abandoned();
        if is_late { Err(ApiError::invalid(&attachment.param, complaint)) } else { Ok(()) }
    }
}

impl AttachmentReader {
    pub fn new(fetcher: Fetcher, guard: Option<Arc<Guard>>) -> Self {
        let (readers, decoders) = (Semaphore::new(READERS), Semaphore::new(DECODERS));
        Self { fetcher, guard, readers, decoders }
    }

    /// Reads a request's attachments, and blocks the thread meanwhile. `images` is `None` for a
    /// model that reads only text.
    pub fn read(
        &self,
        attachments: &[Attachment],
        images: Option<&ImageProcessor>,
        context_tokens: usize,
        allowance: &Allowance,
    ) -> Result<Vec<DecodedFile>, ApiError> {
        let _reader = self.readers.try_acquire().map_err(overloaded)?;
        let is_blind = |guard: &Arc<Guard>| !Handle::current().block_on(guard.sees_images());
        let withholds_images = images.is_some() && self.guard.as_ref().is_some_and(is_blind);
        let images = images.filter(|_| !withholds_images);
        let tiles = images.map_or(0, |images| {
            (context_tokens / images.shape.tile_tokens).min(MAX_TILE_BYTES / images.tile_bytes())
        });
        let deadline = Instant::now() + TIME_LIMIT;
        let mut budget = AttachmentBudget {
            withholds_images,
            files: MAX_ATTACHMENTS,
            tiles,
            is_full: false,
            text_bytes: MAX_TEXT_BYTES,
            deadline,
            allowance,
        };
        // The unanswered message's files are read first, and then the newest, which an agent is
        // working with.
        let (mut order, earlier): (Vec<_>, Vec<_>) =
            attachments.iter().enumerate().partition(|(_, attachment)| attachment.is_fresh);
        order.extend(earlier.into_iter().rev());
        let mut decoded_files = vec![DecodedFile::default(); attachments.len()];
        for (index, attachment) in order {
            decoded_files[index] = match self.read_one(attachment, images, &mut budget) {
                Err(error) if !error.is_bad_request() => return Err(error),
                Err(error) if attachment.is_fresh => {
                    return Err(error.of_attachment(attachment.is_image));
                }
                Err(error) if error.is_too_long() => DecodedFile::note(OVER_LIMIT),
                Err(error) => DecodedFile::note(error.complaint()),
                Ok(decoded_file) => decoded_file,
            };
            allowance.take(TEXT_COPIES * decoded_files[index].text.len())?;
        }
        Ok(decoded_files)
    }

    fn read_one(
        &self,
        attachment: &Attachment,
        images: Option<&ImageProcessor>,
        budget: &mut AttachmentBudget,
    ) -> Result<DecodedFile, ApiError> {
        let invalid = |complaint: String| ApiError::invalid(&attachment.param, complaint);
        if attachment.is_image && budget.withholds_images {
            return Err(invalid(format!("is an image, but {GUARD_IS_BLIND}")));
        }
        if budget.files == 0 && attachment.is_fresh {
            return Err(invalid(format!(
                "is over the limit of {MAX_ATTACHMENTS} images and files"
            )));
        }
        if budget.files == 0 || attachment.is_image && budget.is_full {
            return Err(invalid(OVER_LIMIT.into()));
        }
        budget.files -= 1;
        budget.check_time(attachment)?;
        let mut charge = budget.allowance.account().nothing();
        let content = self.decode(attachment, images, budget, &mut charge)?;
        let decoded_file = Self::for_prompt(content, attachment, images, charge)?;
        budget.tiles = budget.tiles.saturating_sub(decoded_file.tiles.len());
        budget.text_bytes = budget.text_bytes.saturating_sub(decoded_file.text.len());
        Ok(decoded_file)
    }

    /// Returns an attachment's bytes. Only a download is added to `charge`, since a file within the
    /// body has been charged with the body.
    fn bytes_of(&self, attachment: &Attachment, charge: Charge) -> Result<Buffer, ApiError> {
        let Attachment { source, param, .. } = attachment;
        let decoded = match DataUrl::process(source) {
            Ok(url) => url.decode_to_vec().map(|(bytes, _)| bytes),
            Err(_) => match Url::parse(source) {
                Ok(url) => return Handle::current().block_on(self.fetcher.get(url, param, charge)),
                Err(_) => forgiving_base64::decode_to_vec(source.as_bytes()),
            },
        };
        decoded.map(|bytes| Buffer { bytes, charge }).map_err(|cause| {
            ApiError::invalid(param, format!("is no data URL in valid base64: {cause}"))
        })
    }

    /// Decodes an attachment, and adds the memory of the decoder's reply and content to `charge`.
    fn decode(
        &self,
        attachment: &Attachment,
        images: Option<&ImageProcessor>,
        budget: &mut AttachmentBudget,
        charge: &mut Charge,
    ) -> Result<Content, ApiError> {
        let invalid = |complaint| ApiError::invalid(&attachment.param, complaint);
        let Buffer { bytes: file, charge: _file_charge } =
            self.bytes_of(attachment, charge.account().nothing())?;
        let media_type = trackyard_media::media_type(&file);
        if !attachment.is_image {
            let _text_charge = charge.account().charge(DECODED_BYTES_PER_BYTE * file.len())?;
            if let Some(text) = text_in(&file, attachment.source, media_type == Ok(PDF)) {
                let complaint =
                    format!("has more text than the {} bytes that are left", budget.text_bytes);
                let text = Some(text)
                    .filter(|it| it.len() <= budget.text_bytes)
                    .ok_or_else(|| invalid(complaint))?;
                return Ok(Content { text: text.into(), ..Content::default() });
            }
        }
        let no_text =
            if attachment.is_image { "" } else { ", and it is no text in UTF-8 or UTF-16" };
        media_type.map_err(|complaint| invalid(complaint + no_text))?;
        let tiles = images.map(|images| {
            let splits = images.tiling.splits && !attachment.has_low_detail;
            let tiling = Tiling { splits, ..images.tiling };
            let with_previews = self.guard.is_some();
            TileRequest { tiling, max_tiles: budget.tiles, with_previews }
        });
        let turn = async { timeout_at(budget.deadline, self.decoders.acquire()).await };
        let _decoder = Handle::current().block_on(turn).map_err(overloaded)?;
        budget.check_time(attachment)?;
        let job = Job { file: file.into(), tiles, max_text_bytes: budget.text_bytes };
        let mut reply_charged = Ok(());
        let content = trackyard_media::read(&job, |bytes| {
            reply_charged = charge.grow(2 * bytes);
            reply_charged.is_ok()
        });
        reply_charged?;
        let content = content.map_err(|it| ApiError::internal(format!("no decoder runs: {it}")))?;
        content.map_err(|refusal| match refusal {
            Refusal::Complaint(complaint) => invalid(complaint),
            Refusal::NoText(kind) if budget.withholds_images => {
                invalid(format!("{kind}, but {GUARD_IS_BLIND}"))
            }
            Refusal::NoText(kind) => invalid(format!("{kind}, but {READS_ONLY_TEXT}")),
            Refusal::TooManyTiles(tiles) => {
                budget.is_full |= attachment.is_image;
                invalid(format!(
                    "makes {tiles} tiles, but the request has room for {} more; send fewer images \
                     or pages, or a `detail` of low",
                    budget.tiles
                ))
                .with_code(TOO_LONG)
            }
        })
    }

    /// Turns decoded content into its part of the prompt. The tiles keep their charges until the
    /// request ends, since another track may need them.
    fn for_prompt(
        content: Content,
        attachment: &Attachment,
        images: Option<&ImageProcessor>,
        mut charge: Charge,
    ) -> Result<DecodedFile, ApiError> {
        let mut decoded_file = DecodedFile::default();
        if content.pictures.is_empty() || !content.text.is_empty() {
            decoded_file.text = document_text(attachment.name, &content.text);
        }
        for picture in content.pictures {
            let images =
                images.ok_or_else(|| ApiError::internal("the decoder has answered out of turn"))?;
            decoded_file.pictures.push(images.text_for(&picture));
            if let Some(preview) = picture.preview {
                let copies = charge.account().charge(PREVIEW_COPIES * preview.len())?;
                decoded_file.previews.push(copies.attach(preview));
            }
            for pixels in picture.tiles {
                decoded_file
                    .tiles
                    .push(Tile::new(charge.split(pixels.len()).attach(pixels), images.levels));
            }
        }
        Ok(decoded_file)
    }
}
