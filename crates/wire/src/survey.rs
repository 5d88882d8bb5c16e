//! Measures a link with frames like those of decode, and then like those of prefill.

use std::time::{Duration, Instant};

use bytes::Bytes;
use quinn::Connection;
use serde::{Deserialize, Serialize};

use crate::{Channel, Error, Result};

/// The most pings in a survey, which is enough to tell a loss of 1% from none.
const PINGS: usize = 1000;
const PING_BYTES: usize = 1000;
const PING_TIME: Duration = Duration::from_millis(600);
const BULK_BYTES: usize = 1 << 20;
const BULK_TIME: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkReport {
    /// The median time of a small call and its reply, through both network threads.
    pub round_trip_seconds: f64,
    /// The share of packets lost in both directions, while the link is far from full.
    pub loss: f64,
    pub send_bytes_per_second: f64,
    pub receive_bytes_per_second: f64,
    /// The largest IP packet that was found to get through. The search stops within 20 bytes.
    pub mtu: u16,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct EchoRequest {
    padding: Bytes,
    reply_bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Echo {
    padding: Bytes,
    /// The echoing side's counts travel here, since only a sender learns of its losses.
    sent_packets: u64,
    lost_packets: u64,
}

pub(crate) async fn answer(
    connection: &Connection,
    mut channel: Channel<Echo, EchoRequest>,
) -> Result<()> {
    while let Some(EchoRequest { reply_bytes, .. }) = channel.receive().await? {
        if reply_bytes > BULK_BYTES {
            return Err(Error::Malformed(format!("an echo of {reply_bytes} bytes is too long")));
        }
        let (padding, path) = (vec![0; reply_bytes].into(), connection.stats().path);
        let (sent_packets, lost_packets) = (path.sent_packets, path.lost_packets);
        channel.send(&Echo { padding, sent_packets, lost_packets }).await?;
    }
    Ok(())
}

/// Repeats an exchange until `limit`. Returns the seconds of each, and the last echo.
async fn repeat(
    channel: &mut Channel<EchoRequest, Echo>,
    bytes: usize,
    reply_bytes: usize,
    limit: Duration,
) -> Result<(Vec<f64>, Echo)> {
    let (ask, start) =
        (EchoRequest { padding: vec![0; bytes].into(), reply_bytes }, Instant::now());
    let mut seconds = Vec::new();
    loop {
        let sent = Instant::now();
        channel.send(&ask).await?;
        let echo = channel.expect().await?;
        seconds.push(sent.elapsed().as_secs_f64());
        if seconds.len() == PINGS || start.elapsed() > limit {
            return Ok((seconds, echo));
        }
    }
}

/// Measures a link. The connection must be new, so that its counts are the survey's.
pub(crate) async fn run(
    connection: &Connection,
    mut channel: Channel<EchoRequest, Echo>,
) -> Result<LinkReport> {
    let (mut pings, echo) = repeat(&mut channel, PING_BYTES, PING_BYTES, PING_TIME).await?;
    pings.sort_by(f64::total_cmp);
    let path = connection.stats().path;
    let (lost, sent) = (path.lost_packets as f64, path.sent_packets as f64);
    let mut rate = async |bytes, reply_bytes| -> Result<f64> {
        let (seconds, _) = repeat(&mut channel, bytes, reply_bytes, BULK_TIME).await?;
        Ok((seconds.len() * BULK_BYTES) as f64 / seconds.iter().sum::<f64>())
    };
    let headers = if connection.remote_address().ip().to_canonical().is_ipv4() { 28 } else { 48 };
    Ok(LinkReport {
        round_trip_seconds: pings[pings.len() / 2],
        loss: (lost + echo.lost_packets as f64) / (sent + echo.sent_packets as f64),
        send_bytes_per_second: rate(BULK_BYTES, 0).await?,
        receive_bytes_per_second: rate(0, BULK_BYTES).await?,
        mtu: connection.stats().path.current_mtu + headers,
    })
}
