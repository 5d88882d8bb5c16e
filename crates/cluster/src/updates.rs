//! Waits on watch channels whose senders may be gone.

use tokio::sync::watch;

/// Waits for a new value, and for ever if the sender is gone.
pub(crate) async fn changed<T>(receiver: &mut watch::Receiver<T>) {
    if receiver.changed().await.is_err() {
        std::future::pending().await
    }
}
