//! What the front end needs from whatever generates tokens.

use async_trait::async_trait;
use trackyard_generation::{Event, Failure, Generation};

/// The events of one generation, as a track reports them.
pub type EventStream = futures::stream::BoxStream<'static, Event>;

/// A LoRA adapter that requests can name as their `model`.
#[derive(Clone)]
pub struct AdapterName {
    pub name: String,
    pub id: u32,
    /// The fingerprint of the adapter's weights, which keeps its cached prefixes apart.
    pub pin: String,
}

/// Generates tokens for the front end. The router and the proxy each implement it.
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// Returns the most tokens (prompt + generated) that one sequence can have right now.
    fn context_tokens(&self) -> usize;

    fn adapters(&self) -> Vec<AdapterName>;

    /// Admits all generations or none, and returns a stream for each, in order. Dropping a stream
    /// cancels its generation.
    async fn generate(&self, generations: Vec<Generation>) -> Result<Vec<EventStream>, Failure>;

    /// Admits a generation that was interrupted or paused. Its client has been accepted, so this
    /// waits for a place, also when new requests are refused.
    async fn resume(&self, generation: Generation) -> Result<EventStream, Failure>;

    /// Completes when the backend gives up on all requests. Each then ends with this failure.
    async fn stopped(&self) -> Failure {
        std::future::pending().await
    }
}
