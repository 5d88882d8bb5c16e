//! Reads tables of problems, as spreadsheets and data sets have them.

use std::cmp::Reverse;

use anyhow::{Context, Result, ensure};

/// The columns of one kind of table. The question is the first, and the answer is the last.
#[derive(Clone, Copy)]
pub(crate) struct Columns<const N: usize> {
    /// The names that a header may give each column, the likeliest first.
    pub names: [&'static [&'static str]; N],
    /// The columns as an error message lists them.
    pub description: &'static str,
}

pub(crate) const QUESTION: &[&str] = &["question", "problem", "prompt", "input"];
/// The names of the answer's column. MGSM's `answer` is a worked solution where it has an
/// `answer_number`.
pub(crate) const ANSWER: &[&str] =
    &["answer number", "answer", "correct answer", "target", "label"];

struct Row {
    line: usize,
    /// The row's fields, without empty ones at the end.
    fields: Vec<String>,
    /// Whether a quotation mark is left open. The parser then takes all up to the next quotation
    /// mark as one field, and says nothing.
    swallows_lines: bool,
}

fn rows(text: &str, delimiter: u8) -> Result<Vec<Row>> {
    let mut builder = csv::ReaderBuilder::new();
    let reader = builder.delimiter(delimiter).has_headers(false).flexible(true);
    let mut reader = reader.from_reader(text.as_bytes());
    let mut record = csv::StringRecord::new();
    let mut all = Vec::new();
    let mut start = reader.position().clone();
    while reader.read_record(&mut record)? {
        let raw =
            text.get(start.byte() as usize..reader.position().byte() as usize).unwrap_or_default();
        // A record starts with the empty lines before it.
        let line = start.line() as usize + raw.bytes().take_while(|byte| *byte == b'\n').count();
        let is_quoted = |field: &str| raw.contains(&format!("\"{}\"", field.replace('"', "\"\"")));
        let swallows_lines = record.iter().any(|field| field.contains('\n') && !is_quoted(field));
        let mut fields: Vec<_> = record.iter().map(|field| field.trim().to_owned()).collect();
        fields.truncate(
            fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1),
        );
        all.extend((!fields.is_empty()).then_some(Row { line, fields, swallows_lines }));
        start = reader.position().clone();
    }
    Ok(all)
}

/// Returns a header's cell in the spelling of [`Columns`]. "Option A" and "choice_a" become "a".
fn column_name(cell: &str) -> String {
    let cell = cell.to_lowercase();
    let words = cell.split(|it: char| !it.is_alphanumeric());
    words.filter(|word| !["", "choice", "option"].contains(word)).collect::<Vec<_>>().join(" ")
}

/// Where each column is among a row's fields.
struct Layout<const N: usize> {
    places: [usize; N],
    width: usize,
}

impl<const N: usize> Layout<N> {
    /// Returns the layout that `row` gives, if it names the answer's column and leaves no doubt
    /// about the others. Columns with unknown names count in their usual order.
    fn named_by(row: &Row, columns: Columns<N>) -> Option<Self> {
        let names: Vec<_> = row.fields.iter().map(|cell| column_name(cell)).collect();
        let places =
            |name: &'static str| (0..names.len()).filter(|&at| names[at] == name).collect();
        let found = columns.names.map(|known| {
            known.iter().copied().map(places).find(|all: &Vec<usize>| !all.is_empty())
        });
        let found = found.map(Option::unwrap_or_default);
        let mut others = (0..names.len()).filter(|at| !found.iter().any(|it| it.contains(at)));
        let mut places = [0; N];
        for (column, found) in found.iter().enumerate() {
            places[column] = match found[..] {
                [place] => place,
                [] if column + 1 < N && names.len() == N => others.next()?,
                _ => return None,
            };
        }
        Some(Self { places, width: names.len() })
    }

    fn fields(&self, row: &Row, description: &str) -> Result<[String; N]> {
        ensure!(!row.swallows_lines, "a quotation mark is not closed where its field ends");
        let (expected, found) = (self.width, row.fields.len());
        let fits = found <= expected && self.places.iter().all(|&place| place < found);
        ensure!(fits, "expected {expected} fields ({description}), found {found}");
        let fields = self.places.map(|place| row.fields[place].clone());
        ensure!(!fields[0].is_empty(), "the question is empty");
        Ok(fields)
    }
}

/// Reads each row's `columns`, with whichever delimiter fits the table best.
pub(crate) fn table<const N: usize, T>(
    text: &str,
    columns: Columns<N>,
    read: impl Fn(&[String; N]) -> Result<T>,
) -> Result<Vec<T>> {
    let read = |row: &Row, layout: &Layout<N>| {
        let problem = layout.fields(row, columns.description).and_then(|fields| read(&fields));
        problem.with_context(|| format!("line {}", row.line))
    };
    let reading = |rows: Vec<Row>| {
        let plain = Layout { places: std::array::from_fn(|at| at), width: N };
        // What stands above the header is a title, as long as none of it is a problem.
        let mut top = rows.iter().enumerate().take_while(|(_, row)| read(row, &plain).is_err());
        let header = top.find_map(|(at, row)| Some((at + 1, Layout::named_by(row, columns)?)));
        let (start, layout) = header.unwrap_or((0, plain));
        // Files that were joined have a header each.
        let is_header = |row: &&Row| start > 0 && row.fields == rows[start - 1].fields;
        let body = rows[start..].iter().filter(|row| !is_header(row));
        let misses: usize = body.clone().map(|row| row.fields.len().abs_diff(layout.width)).sum();
        let problems: Vec<_> = body.map(|row| read(row, &layout)).collect();
        ((problems.iter().flatten().count(), Reverse(misses)), problems)
    };
    // Spreadsheets choose their delimiter by country. Of equal readings the last is taken, since
    // text and numbers have commas of their own.
    let readings = [b',', b';', b'\t'].map(|delimiter| rows(text, delimiter).map(reading));
    let readings = readings.into_iter().collect::<Result<Vec<_>>>()?;
    readings.into_iter().max_by_key(|(fit, _)| *fit).into_iter().flat_map(|it| it.1).collect()
}
