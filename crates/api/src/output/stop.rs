//! Finds stop strings in text that arrives in pieces.

/// Holds back the end of the text for as long as it could be the start of a stop string.
#[derive(Default)]
pub struct StopFilter {
    held: String,
}

pub struct Filtered {
    /// The text that can be shown.
    pub text: String,
    /// The index of the stop string that has ended the text.
    pub stop: Option<usize>,
}

impl StopFilter {
    /// Searches the next piece of text. With `shows_stop`, the text ends after a stop string
    /// instead of before it.
    pub fn push(&mut self, piece: &str, stops: &[String], shows_stop: bool) -> Filtered {
        let mut text = std::mem::take(&mut self.held);
        text.push_str(piece);

        // The match that ends first wins, so the result does not depend on where pieces end.
        let matches = stops.iter().enumerate().filter_map(|(index, stop)| {
            let start = text.find(stop.as_str())?;
            Some((start + stop.len(), start, index))
        });
        if let Some((end, start, index)) = matches.min() {
            text.truncate(if shows_stop { end } else { start });
            return Filtered { text, stop: Some(index) };
        }

        let mut starts = text.char_indices().map(|(start, _)| start);
        let undecided = starts.find(|&at| stops.iter().any(|stop| stop.starts_with(&text[at..])));
        self.held = text.split_off(undecided.unwrap_or(text.len()));
        Filtered { text, stop: None }
    }

    /// Ends the text, and returns what was held back.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
