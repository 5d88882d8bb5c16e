//! The one failure of a load that is worth another try.

use std::time::Duration;

/// After the checkpoint could not be reached, shards that need it fail at once for this long.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// No source has a good copy of the shard now, or the node no longer needs one.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct ShardUnavailable(pub String);
