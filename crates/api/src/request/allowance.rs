//! The memory that validating one request takes.

use std::cell::{Cell, RefCell};
use std::sync::Weak;

use axum::http::StatusCode;
use trackyard_generation::Generation;
use trackyard_service::{Account, Charge};

use crate::error::ApiError;

/// While a generation is being admitted, the backend holds this many more copies of it.
pub const ADMISSION_COPIES: usize = 3;

/// Returns the memory of one copy of a generation. The tiles' pixels are shared, and charged when
/// read.
pub fn generation_bytes(generation: &Generation) -> usize {
    let Generation { prompt, generated, tiles, sampling, grammar, .. } = generation;
    size_of::<Generation>()
        + size_of_val(&prompt[..])
        + size_of_val(&generated[..])
        + size_of_val(&tiles[..])
        + size_of_val(&sampling.logit_bias[..])
        + grammar.as_ref().map_or(0, |grammar| grammar.lark.len())
}

/// The charge for one request's validation, which grows as the work allocates.
pub struct Allowance {
    charge: RefCell<Charge>,
    scratch_bytes: Cell<usize>,
    client: Weak<()>,
}

impl Allowance {
    /// Starts from `charge`. `client` is alive for as long as someone waits for the result.
    pub fn new(charge: Charge, client: Weak<()>) -> Self {
        Self { charge: charge.into(), scratch_bytes: 0.into(), client }
    }

    pub fn is_abandoned(&self) -> bool {
        self.client.strong_count() == 0
    }

    pub fn account(&self) -> Account {
        self.charge.borrow().account().clone()
    }

    /// Charges for memory that is about to be allocated. It also fails once the client has left,
    /// which ends the work.
    pub fn take(&self, bytes: usize) -> Result<(), ApiError> {
        if self.is_abandoned() {
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "the client has left"));
        }
        Ok(self.charge.borrow_mut().grow(bytes)?)
    }

    /// Charges for memory that one step frees before the next, so that only the largest counts.
    pub fn take_scratch(&self, bytes: usize) -> Result<(), ApiError> {
        let before = self.scratch_bytes.get();
        self.take(bytes.saturating_sub(before))?;
        self.scratch_bytes.set(before.max(bytes));
        Ok(())
    }

    /// Hands over the charge for bytes that have been taken and outlive the validation.
    pub fn keep(&self, bytes: usize) -> Charge {
        self.charge.borrow_mut().split(bytes)
    }
}
