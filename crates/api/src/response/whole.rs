//! A response sent in one piece.

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures::TryStreamExt;

use super::{Reply, Shape};
use crate::error::ApiError;
use crate::output::{Delta, Deltas, TokenCounts};

pub async fn respond<S: Shape>(reply: Reply, mut deltas: Deltas) -> Result<Response, ApiError> {
    let mut wholes: Vec<_> = (0..reply.choices).map(|_| Delta::default()).collect();
    while let Some((index, delta)) = deltas.try_next().await? {
        wholes[index].append(delta);
    }
    // The logprobs of a batch of long prompts come to many megabytes.
    let write = tokio::task::spawn_blocking(move || {
        let choices = wholes.iter().enumerate();
        let choices = choices.map(|(index, whole)| S::choice(index, whole, reply.logprobs()));
        let counts = wholes.iter().fold(TokenCounts::default(), TokenCounts::with);
        Json(reply.envelope(S::OBJECT, choices.collect(), Some(counts))).into_response()
    });
    write.await.map_err(|_| ApiError::internal("the response could not be written"))
}
