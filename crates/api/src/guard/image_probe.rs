//! Tests whether the guard sees images. Some servers drop an image that their model cannot take,
//! and answer as if it were not there, so a verdict of "safe" proves nothing.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use trackyard_media::plain_preview;

use super::client::{GuardClient, with_image, words};

/// How long a test's result holds, since a guard's model can be replaced at any time.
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

async fn names_every_colour(client: &GuardClient) -> Result<bool, String> {
    for (name, colour) in COLOURS {
        let mut content = with_image(&plain_preview(colour)?, QUESTION);
        content[0]["image_url"]["detail"] = "low".into();
        let reply = client.ask(client.chat(content)).await?;
        let is_named = |name| words(&reply).any(|word| word.eq_ignore_ascii_case(name));
        if COLOURS.iter().any(|&(other, _)| is_named(other) != (other == name)) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The last test's result, and the time until which it holds.
#[derive(Default)]
pub struct ImageProbe(watch::Sender<Option<(bool, Instant)>>);

impl ImageProbe {
    /// Returns whether the guard sees images, by a recent test or a new one. Any doubt counts as
    /// no.
    pub async fn passes(&self, client: &GuardClient) -> bool {
        let last = *self.0.borrow();
        if let Some((sees, until)) = last
            && Instant::now() < until
        {
            return sees;
        }
        let result = names_every_colour(client).await;
        let sees = result == Ok(true);
        if !sees && last.is_none_or(|(saw, _)| saw) {
            let cause = result.as_ref().err().map_or("it cannot name their colours", |it| it);
            tracing::warn!("images are kept from the model, since the guard sees none: {cause}");
        }
        // An error may be a passing one, so the next request tests again.
        let lifetime = if result.is_ok() { RESULT_LIFETIME } else { Duration::ZERO };
        self.0.send_replace(Some((sees, Instant::now() + lifetime)));
        sees
    }
}
