//! The names of a split model's files, such as `model-00002-of-00003.gguf`.

const EXTENSION: &str = ".gguf";
const DIGITS: usize = 5;

/// A GGUF file's name, or its path in a folder or a repository.
pub(super) struct PartName<'a> {
    /// The name without the part's numbers and the extension.
    pub stem: &'a str,
    extension: &'a str,
    number: u64,
    count: u64,
    is_numbered: bool,
}

/// Returns the end of the name of part `number`, which counts from one.
pub(super) fn part_suffix(number: u64, count: u64) -> String {
    format!("-{number:0DIGITS$}-of-{count:0DIGITS$}{EXTENSION}")
}

/// Splits `model-00002-of-00003` into `model`, 2 and 3.
fn numbered(name: &str) -> Option<(&str, u64, u64)> {
    let digits = |text: &str| {
        let is_number = text.len() == DIGITS && text.bytes().all(|it| it.is_ascii_digit());
        text.parse::<u64>().ok().filter(|_| is_number)
    };
    let (rest, count) = name.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let (number, count) = (digits(number)?, digits(count)?);
    (1..=count).contains(&number).then_some((stem, number, count))
}

impl<'a> PartName<'a> {
    /// Returns `None` for a name that does not end in `.gguf`.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (whole, extension) = name.split_at_checked(name.len().checked_sub(EXTENSION.len())?)?;
        let numbers = numbered(whole);
        let (stem, number, count) = numbers.unwrap_or((whole, 1, 1));
        let name = Self { stem, extension, number, count, is_numbered: numbers.is_some() };
        extension.eq_ignore_ascii_case(EXTENSION).then_some(name)
    }

    /// Returns the name of another part of the same model.
    pub fn part(&self, number: u64) -> String {
        let Self { stem, extension, count, .. } = self;
        match self.is_numbered {
            true => format!("{stem}-{number:0DIGITS$}-of-{count:0DIGITS$}{extension}"),
            false => format!("{stem}{extension}"),
        }
    }
}

/// Returns the names of all of a model's files in order, given the name of the first.
pub(crate) fn part_names(first: &str) -> Result<Vec<String>, String> {
    match PartName::parse(first) {
        None => Ok(vec![first.into()]),
        Some(name) if name.number == 1 => Ok((1..=name.count).map(|it| name.part(it)).collect()),
        Some(name @ PartName { number, count, .. }) => Err(format!(
            "it is part {number} of {count} of a split model; give the first part, {}",
            name.part(1)
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_in_llama_cpps_form_has_other_parts() {
        let parts = ["Q8_0/m-00001-of-00002.GGUF", "Q8_0/m-00002-of-00002.GGUF"];
        assert_eq!(part_names(parts[0]).unwrap(), parts);
        assert!(part_names(parts[1]).unwrap_err().ends_with(parts[0]));
        for name in ["m.gguf", "sha256-12ab", "é😀gg", "m-1-of-2.gguf", "m-00001-of-00000.gguf"]
        {
            assert_eq!(part_names(name).unwrap(), [name]);
        }
    }
}
