//! Tool calls: how each family writes them, and how they are read back.

mod format;
mod json;
mod parser;
mod parts;

pub use format::{CallFormat, HARMONY, Tags, UNKNOWN};
pub use json::{StringReader, escaped};
pub use parser::CallParser;
pub use parts::{CallContext, CallDelta, CallHeader, ValueEncoding, is_name_character};
