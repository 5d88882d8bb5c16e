//! Reads a request's images and PDFs, within bounds on all that this takes.

mod fetch;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use data_url::{DataUrl, forgiving_base64};
use reqwest::Url;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};
use trackyard_media::{Content, Job, Refusal, TileRequest, Tiling};
use trackyard_service::Charge;
use trackyard_wire::generation::{Failure, Tile};

pub use self::fetch::Fetcher;
use crate::buffer::Buffer;
use crate::error::ApiError;
use crate::guard::Guard;
use crate::request::Allowance;
use crate::text::ImageProcessor;

pub const MAX_ATTACHMENTS: usize = 128;
/// Of one request. They travel in one frame.
pub const MAX_TILE_BYTES: usize = 96 << 20;
const MAX_TEXT_BYTES: usize = 4 << 20;
/// A preview is in memory as a file, in base64, in a question and in that question's body.
const PREVIEW_COPIES: usize = 5;
/// A file's text is copied into its message and into the template's variables.
const TEXT_COPIES: usize = 3;
const DECODERS: usize = 2;
/// Requests that fetch, decode or wait to. Each blocks a thread.
const READERS: usize = 64;
/// No further file of a request is begun after this.
const TIME_LIMIT: Duration = Duration::from_secs(120);
/// Stands in for an image or a scan. A refusal would make every later turn of the conversation fail.
const WITHHELD: &str = "[An image is left out here, because the safety check cannot see images.]\n";

pub struct Attachment<'a> {
    /// Of its part.
    pub param: String,
    /// A URL, or bare base64.
    pub source: &'a str,
    pub name: Option<&'a str>,
    pub has_low_detail: bool,
}

/// What an attachment puts into the prompt.
#[derive(Default)]
pub struct Reading {
    /// For each image or page, what a placeholder becomes.
    pub pictures: Vec<String>,
    pub tiles: Vec<Tile>,
    /// For each image or page, what the guard must pass. Empty without a guard.
    pub previews: Vec<Bytes>,
    pub text: String,
}

pub struct Reader {
    fetcher: Fetcher,
    guard: Option<Arc<Guard>>,
    readers: Semaphore,
    decoders: Semaphore,
}

fn overloaded<T>(_: T) -> ApiError {
    Failure::Overloaded("too many requests have images or documents".into()).into()
}

/// What is left for the rest of a request's files.
struct Room<'a> {
    /// Set where the model could see images, but the guard cannot check them.
    withholds_images: bool,
    tiles: usize,
    text_bytes: usize,
    deadline: Instant,
    allowance: &'a Allowance,
}

impl Room<'_> {
    fn check_time(&self, attachment: &Attachment) -> Result<(), ApiError> {
        let complaint = format!("was not reached in {TIME_LIMIT:?}; send fewer files");
        let is_late = Instant::now() > self.deadline || self.allowance.is_abandoned();
        if is_late { Err(ApiError::invalid(&attachment.param, complaint)) } else { Ok(()) }
    }
}

impl Reader {
    pub fn new(fetcher: Fetcher, guard: Option<Arc<Guard>>) -> Self {
        let (readers, decoders) = (Semaphore::new(READERS), Semaphore::new(DECODERS));
        Self { fetcher, guard, readers, decoders }
    }

    /// Blocks. `images` is `None` for a model that reads only text.
    pub fn read(
        &self,
        attachments: &[Attachment],
        images: Option<&ImageProcessor>,
        context_tokens: usize,
        allowance: &Allowance,
    ) -> Result<Vec<Reading>, ApiError> {
        let _place = self.readers.try_acquire().map_err(overloaded)?;
        let is_blind = |guard: &Arc<Guard>| !Handle::current().block_on(guard.sees_images());
        let withholds_images = images.is_some() && self.guard.as_ref().is_some_and(is_blind);
        let images = images.filter(|_| !withholds_images);
        let tiles = images.map_or(0, |images| {
            (context_tokens / images.shape.tile_tokens).min(MAX_TILE_BYTES / images.tile_bytes())
        });
        let deadline = Instant::now() + TIME_LIMIT;
        let mut room =
            Room { withholds_images, tiles, text_bytes: MAX_TEXT_BYTES, deadline, allowance };
        let read = |attachment: &Attachment| {
            room.check_time(attachment)?;
            let mut charge = allowance.account().nothing();
            let content = self.decode(attachment, images, &room, &mut charge)?;
            let reading = Self::present(content, attachment, images, charge)?;
            allowance.take(TEXT_COPIES * reading.text.len())?;
            room.tiles = room.tiles.saturating_sub(reading.tiles.len());
            room.text_bytes = room.text_bytes.saturating_sub(reading.text.len());
            Ok(reading)
        };
        attachments.iter().map(read).collect()
    }

    /// A file that comes within the body has been charged with it.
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

    /// Adds the decoder's reply, and the content that is made of it, to `charge`.
    fn decode(
        &self,
        attachment: &Attachment,
        images: Option<&ImageProcessor>,
        room: &Room,
        charge: &mut Charge,
    ) -> Result<Content, ApiError> {
        let invalid = |complaint| ApiError::invalid(&attachment.param, complaint);
        let Buffer { bytes: file, charge: _file_charge } =
            self.bytes_of(attachment, charge.account().nothing())?;
        trackyard_media::media_type(&file).map_err(invalid)?;
        let tiles = images.map(|images| {
            let splits = images.tiling.splits && !attachment.has_low_detail;
            let (tiling, with_previews) =
                (Tiling { splits, ..images.tiling }, self.guard.is_some());
            TileRequest { tiling, room: room.tiles, with_previews }
        });
        let turn = async { timeout_at(room.deadline, self.decoders.acquire()).await };
        let _decoder = Handle::current().block_on(turn).map_err(overloaded)?;
        room.check_time(attachment)?;
        let job = Job { file: file.into(), tiles, room_bytes: room.text_bytes };
        let mut room_for_reply = Ok(());
        let content = trackyard_media::read(&job, |bytes| {
            room_for_reply = charge.grow(2 * bytes);
            room_for_reply.is_ok()
        });
        room_for_reply?;
        let content = content.map_err(|it| ApiError::internal(format!("no decoder runs: {it}")))?;
        content.or_else(|refusal| match refusal {
            Refusal::Complaint(complaint) => Err(invalid(complaint)),
            Refusal::NoText(_) if room.withholds_images => {
                Ok(Content { text: WITHHELD.into(), ..Content::default() })
            }
            Refusal::NoText(kind) => {
                Err(invalid(format!("{kind}, but this model reads only text")))
            }
            Refusal::NoRoom(tiles) => Err(invalid(format!(
                "makes {tiles} tiles, but the request has room for {} more; send fewer images or \
                 pages, or a `detail` of low",
                room.tiles
            ))
            .with_code("context_length_exceeded")),
        })
    }

    /// The tiles keep their charges until the request ends, since another track may need them.
    fn present(
        content: Content,
        attachment: &Attachment,
        images: Option<&ImageProcessor>,
        mut charge: Charge,
    ) -> Result<Reading, ApiError> {
        let mut reading = Reading::default();
        if !content.text.is_empty() {
            let name: String = attachment.name.unwrap_or("document").chars().take(255).collect();
            reading.text = format!("[{name}]\n{}", content.text);
        }
        for picture in content.pictures {
            let images =
                images.ok_or_else(|| ApiError::internal("the decoder has answered out of turn"))?;
            reading.pictures.push(images.text_for(&picture));
            if let Some(preview) = picture.preview {
                let copies = charge.account().charge(PREVIEW_COPIES * preview.len())?;
                reading.previews.push(copies.attach(preview));
            }
            for pixels in picture.tiles {
                reading
                    .tiles
                    .push(Tile::new(charge.split(pixels.len()).attach(pixels), images.levels));
            }
        }
        Ok(reading)
    }
}
