//! Translates between the tensor names in a family's files and those in its spec.

/// Pairs of a text in the files' names, and the text that stands for it in the spec's names. They
/// apply in order. A text that starts with `^` or ends with `$` matches only at that end of a name.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Spelling(pub &'static [(&'static str, &'static str)]);

fn replaced<'a>(name: &str, pairs: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let name = pairs.fold(format!("^{name}$"), |name, (from, to)| match name.contains(from) {
        true => name.replacen(from, to, 1),
        false => name,
    });
    name[1..name.len() - 1].into()
}

impl Spelling {
    pub fn is_plain(self) -> bool {
        self.0.is_empty()
    }

    pub fn in_spec(self, stored: &str) -> String {
        replaced(stored, self.0.iter().copied())
    }

    /// Returns the name that the family's maker gives a tensor.
    pub fn published(self, name: &str) -> String {
        replaced(name, self.0.iter().rev().map(|&(stored, own)| (own, stored)))
    }
}
