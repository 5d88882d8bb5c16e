//! Finds stop strings in text that arrives in pieces.

/// Holds back the end of the text for as long as it could be the start of a stop string.
#[derive(Default)]
pub struct StopFilter {
    held: String,
}

pub struct Filtered {
    /// Text that is certain to be no part of a stop string.
    pub text: String,
    pub stopped: bool,
}

impl StopFilter {
    pub fn push(&mut self, piece: &str, stops: &[String]) -> Filtered {
        let mut text = std::mem::take(&mut self.held);
        text.push_str(piece);

        // The match that ends first wins, so the result does not depend on where pieces end.
        let matches = stops.iter().filter_map(|stop| {
            let start = text.find(stop.as_str())?;
            Some((start + stop.len(), start))
        });
        if let Some((_, start)) = matches.min() {
            text.truncate(start);
            return Filtered { text, stopped: true };
        }

        let mut starts = text.char_indices().map(|(start, _)| start);
        let undecided = starts.find(|&at| stops.iter().any(|stop| stop.starts_with(&text[at..])));
        self.held = text.split_off(undecided.unwrap_or(text.len()));
        Filtered { text, stopped: false }
    }

    /// At the end of the text, what was held back turns out to be ordinary.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
