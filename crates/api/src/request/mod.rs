//! Validation: from a JSON body to a `ValidRequest`, the only thing that reaches the backend.

mod allowance;
pub mod chat;
pub mod completion;
mod context;
mod fields;
mod history;
pub mod messages;
mod options;
mod origins;
mod output_format;
mod parts;
mod prompt;
mod reasoning;
pub mod responses;
mod sampling;
mod schema_recorder;
mod tools;
mod truncation;
mod unsupported;
mod valid;

pub use allowance::{ADMISSION_COPIES, Allowance, generation_bytes};
pub use context::{ReadFiles, RequestContext};
pub use fields::{Object, quote};
pub use options::{Delivery, MAX_SEQUENCES_PER_REQUEST};
pub use origins::{CallKind, Origin, Origins};
pub use parts::attached_bytes;
pub use sampling::RequestDefaults;
pub use schema_recorder::SchemaRecorder;
pub use tools::Toolbox;
pub use valid::ValidRequest;
