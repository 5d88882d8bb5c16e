//! Shows progress as a bar on a terminal, and otherwise as a log line for each step.

use indicatif::{ProgressBar, ProgressStyle};

pub(crate) struct Progress(ProgressBar);

impl Progress {
    pub fn new(work: &'static str, steps: usize) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} {eta}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(steps as u64).with_style(style).with_message(work);
        bar.tick();
        Self(bar)
    }

    pub fn step(&self, note: &str) {
        self.0.inc(1);
        if self.0.is_hidden() {
            let (done, all) = (self.0.position(), self.0.length().unwrap_or_default());
            tracing::info!("{} {done}/{all}{note}", self.0.message());
        }
    }
}
