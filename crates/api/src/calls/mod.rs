//! Tool calls: how each family writes them, and how they are read back.

mod delimited;
mod families;
mod format;
mod json;
mod parser;
mod parts;

pub use delimited::is_bare_key;
pub use families::{HARMONY, UNKNOWN};
pub use format::{Arguments, CallFormat, Tags};
pub use json::{StringReader, escaped};
pub use parser::CallParser;
pub use parts::{CallContext, CallDelta, CallHeader, ValueEncoding, is_name_character};
