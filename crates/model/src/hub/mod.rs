//! Downloads from the Hugging Face hub: whole files into its standard cache, or ranges of them.

mod blob;
mod cache;
mod client;
mod download;
mod listing;
mod ranges;
mod retry;
mod settings;
mod snapshot;

pub(crate) use self::ranges::HubFile;
pub(crate) use self::snapshot::{
    OPTIONAL_TEXT_FILES, Snapshot, TOKENIZER_FILES, blocking, is_hub_id,
};
