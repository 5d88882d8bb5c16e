//! Typed frames on a QUIC stream: a little-endian u32 length, then the message in postcard.

use std::marker::PhantomData;

use bytes::BytesMut;
use futures::StreamExt;
use postcard::experimental::serialized_size;
use quinn::{RecvStream, SendStream};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Semaphore;
use tokio_util::codec::{Decoder, FramedRead};

use crate::{Error, MAX_FRAME_BYTES, Result};

const LENGTH_BYTES: usize = size_of::<u32>();

/// A frame of up to this size is sent without waiting for others.
const SMALL_FRAME_BYTES: usize = 256 << 10;

fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    let frame = postcard::to_extend(message, vec![0; LENGTH_BYTES]);
    let mut frame = frame.map_err(|cause| Error::Malformed(cause.to_string()))?;
    let length = frame.len() - LENGTH_BYTES;
    if length > MAX_FRAME_BYTES {
        return Err(Error::Oversized(length));
    }
    frame[..LENGTH_BYTES].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(frame)
}

struct Frames;

impl Decoder for Frames {
    type Item = BytesMut;
    type Error = Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<BytesMut>> {
        let Some(length) = buffer.first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(Error::Oversized(length));
        }
        if let Some(missing @ 1..) = (LENGTH_BYTES + length).checked_sub(buffer.len()) {
            buffer.reserve(missing);
            return Ok(None);
        }
        Ok(Some(buffer.split_to(LENGTH_BYTES + length).split_off(LENGTH_BYTES)))
    }

    fn decode_eof(&mut self, buffer: &mut BytesMut) -> Result<Option<BytesMut>> {
        match self.decode(buffer)? {
            None if !buffer.is_empty() => Err(Error::Truncated(buffer.len())),
            frame => Ok(frame),
        }
    }
}

async fn write(stream: &mut SendStream, message: &impl Serialize) -> Result<usize> {
    let frame = encode(message)?;
    let bytes = frame.len();
    stream.write_chunk(frame.into()).await.map_err(Error::link)?;
    Ok(bytes)
}

pub(crate) fn serialize(message: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(message).map_err(|cause| Error::Malformed(cause.to_string()))
}

pub(crate) fn parse<T: DeserializeOwned>(frame: &[u8]) -> Result<T> {
    match postcard::take_from_bytes(frame) {
        Ok((message, [])) => Ok(message),
        Ok((_, rest)) => Err(Error::Malformed(format!("{} bytes are left over", rest.len()))),
        Err(cause) => Err(Error::Malformed(cause.to_string())),
    }
}

/// Parses a whole stream as a channel would. This is public for fuzzing.
#[doc(hidden)]
pub fn parse_frames<T: DeserializeOwned>(stream: &[u8]) -> Result<Vec<T>> {
    let mut buffer = stream.into();
    let frames = std::iter::from_fn(|| Frames.decode_eof(&mut buffer).transpose());
    frames.map(|frame| parse(&frame?)).collect()
}

async fn read<T: DeserializeOwned>(
    stream: &mut FramedRead<RecvStream, Frames>,
) -> Result<Option<T>> {
    stream.next().await.map(|frame| parse(&frame?)).transpose()
}

fn ended() -> Error {
    Error::Link("the peer ended the stream".into())
}

/// One stream that sends `Out` and receives `In`. Dropping it tells the peer to stop.
pub struct Channel<Out, In> {
    send: SendStream,
    receive: FramedRead<RecvStream, Frames>,
    /// A bound on the bytes of large frames that this and other channels are sending.
    shared_bytes: Option<&'static Semaphore>,
    messages: PhantomData<fn(Out) -> In>,
}

impl<Out: Serialize, In: DeserializeOwned> Channel<Out, In> {
    pub(crate) fn new(send: SendStream, receive: RecvStream) -> Self {
        let receive = FramedRead::new(receive, Frames);
        Self { send, receive, shared_bytes: None, messages: PhantomData }
    }

    /// Makes a large message wait for its size in permits before it is encoded. `bytes` must have
    /// [`MAX_FRAME_BYTES`] of them.
    pub(crate) fn sharing(self, bytes: &'static Semaphore) -> Self {
        Self { shared_bytes: Some(bytes), ..self }
    }

    /// Sends a message, and returns the bytes sent. If cancelled, it leaves part of a frame: drop
    /// the channel then.
    pub async fn send(&mut self, message: &Out) -> Result<usize> {
        let sized = self.shared_bytes.and_then(|it| Some((it, serialized_size(message).ok()?)));
        let _permits = match sized {
            Some((shared, bytes)) if bytes > SMALL_FRAME_BYTES => {
                shared.acquire_many(bytes.min(MAX_FRAME_BYTES) as u32).await.ok()
            }
            _ => None,
        };
        write(&mut self.send, message).await
    }

    /// Receives a message. Returns `None` once the peer has ended the stream between two frames.
    pub async fn receive(&mut self) -> Result<Option<In>> {
        read(&mut self.receive).await
    }

    /// Receives a message that the peer owes, so that the end of the stream is an error.
    pub async fn expect(&mut self) -> Result<In> {
        self.receive().await?.ok_or_else(ended)
    }

    /// Sends and receives at once, since two peers that both sent first could fill the windows and
    /// wait for ever. What arrived before an error may explain it.
    pub async fn exchange(&mut self, sent: &[Out], expected: usize) -> (Vec<In>, Result<()>) {
        let mut received = Vec::with_capacity(expected);
        let sending = async {
            for message in sent {
                write(&mut self.send, message).await?;
            }
            Ok(())
        };
        let receiving = async {
            for _ in 0..expected {
                received.push(read(&mut self.receive).await?.ok_or_else(ended)?);
            }
            Ok(())
        };
        let (sending, receiving): (Result<()>, Result<()>) = futures::join!(sending, receiving);
        (received, receiving.and(sending))
    }

    /// Frees the buffer that still has the frames which have been read.
    pub fn renew_buffer(&mut self) {
        let buffer = self.receive.read_buffer_mut();
        *buffer = buffer[..].into();
    }

    /// Completes when the peer stops listening.
    pub async fn abandoned(&self) {
        let _ = self.send.stopped().await;
    }

    /// Ends the stream, and waits until the peer has acknowledged all of it or stopped listening.
    pub async fn finish(&mut self) {
        // This fails only for a stream that has ended already.
        let _ = self.send.finish();
        self.abandoned().await;
    }

    /// Sends bytes as they are and ends the stream, for tests of what peers do with broken frames.
    #[doc(hidden)]
    pub async fn finish_with(&mut self, bytes: &[u8]) -> Result<()> {
        self.send.write_all(bytes).await.map_err(Error::link)?;
        self.send.finish().map_err(Error::link)
    }
}
