//! How a client of `/v1/responses` knows each function that the model can call.

use std::collections::HashMap;

/// The kind of tool that a function stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum CallKind {
    Function,
    Custom,
    Search,
}

/// How the client knows a function.
#[derive(Clone)]
pub struct Origin {
    pub kind: CallKind,
    pub name: String,
    pub namespace: Option<String>,
}

/// The origin of each function, by the name that the model calls.
pub type Origins = HashMap<String, Origin>;
