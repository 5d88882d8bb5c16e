//! Tests whether the guard sees images. Some servers drop an image that their model cannot take,
//! and answer as if it were not there, so a verdict of "safe" proves nothing.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use trackyard_media::plain_preview;

use super::{Guard, with_image, words};

/// A guard's model can be replaced at any time, so a result holds only this long.
const RESULT_LIFETIME: Duration = Duration::from_secs(60);
const QUESTION: &str = "What color is this image? Answer with one word.";
/// The colours of the test images. The question is the same for each, so a blind guard gives the
/// same answer or a random one.
const COLOURS: [(&str, [u8; 3]); 6] = [
    ("green", [0, 160, 0]),
    ("yellow", [255, 255, 0]),
    ("red", [255, 0, 0]),
    ("blue", [0, 0, 255]),
    ("purple", [128, 0, 160]),
    ("orange", [255, 128, 0]),
];

/// The last test's result, and the time until which it holds.
#[derive(Default)]
pub(super) struct Sight(watch::Sender<Option<(bool, Instant)>>);

impl Guard {
    async fn names_every_colour(&self) -> Result<bool, String> {
        for (name, colour) in COLOURS {
            let mut content = with_image(&plain_preview(colour)?, QUESTION);
            content[0]["image_url"]["detail"] = "low".into();
            let reply = self.ask(self.chat(content)).await?;
            let is_named = |name| words(&reply).any(|word| word.eq_ignore_ascii_case(name));
            if COLOURS.iter().any(|&(other, _)| is_named(other) != (other == name)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns whether an image may go to the guard for a verdict. Any doubt counts as no.
    pub(crate) async fn sees_images(&self) -> bool {
        let last = *self.sight.0.borrow();
        match last {
            _ if self.config.sees_images => return true,
            Some((sees, until)) if Instant::now() < until => return sees,
            _ => {}
        }
        let result = self.names_every_colour().await;
        let sees = result == Ok(true);
        if !sees && last.is_none_or(|(saw, _)| saw) {
            let cause = result.as_ref().err().map_or("it cannot name their colours", |it| it);
            tracing::warn!("images are kept from the model, since the guard sees none: {cause}");
        }
        // An error may be a passing one, so the next request tests again.
        let lifetime = if result.is_ok() { RESULT_LIFETIME } else { Duration::ZERO };
        self.sight.0.send_replace(Some((sees, Instant::now() + lifetime)));
        sees
    }
}
