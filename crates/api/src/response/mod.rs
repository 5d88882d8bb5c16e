//! Writes deltas in each API's shapes, whole or as server-sent events.

mod blocks;
mod chat;
mod choices;
mod completion;
mod messages;
mod responses;
mod send;
mod writer;

pub use messages::Messages;
pub use responses::Responses;
pub use writer::{AnswerWriter, Reply};

pub type Chat = choices::Choices<chat::Chat>;
pub type Completion = choices::Choices<completion::Completion>;
