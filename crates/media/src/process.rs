//! Decodes each file in a process of its own. A small file can ask a decoder for any amount of
//! memory or time, or crash it, and the router's streams must outlive that.

use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::{Content, Job, Refusal};

/// The subcommand that calls [`serve_one`].
pub const READER_COMMAND: &str = "read-attachment";
/// The limit on a decoder's memory, which fits a photo of the most pixels and a rotated copy of it.
const MAX_MEMORY_BYTES: u64 = 1 << 30;
const MAX_SECONDS: u64 = 30;
const PIECE_BYTES: u64 = 256 << 10;

/// Reads all of `pipe`, telling `reserve` of each piece.
fn read_reply(mut pipe: impl Read, mut reserve: impl FnMut(usize) -> bool) -> io::Result<Vec<u8>> {
    let mut reply = Vec::new();
    while let bytes @ 1.. = pipe.by_ref().take(PIECE_BYTES).read_to_end(&mut reply)? {
        if !reserve(bytes) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
    }
    Ok(reply)
}

/// Decodes a file in a child process, and blocks until the process has ended. `reserve` is given
/// the size of each piece of its reply, and ends the reading with an error by returning false.
pub fn read(job: &Job, reserve: impl FnMut(usize) -> bool) -> io::Result<Result<Content, Refusal>> {
    // This path holds when an upgrade has replaced the file. A crash's message may quote the input.
    let mut child = Command::new("/proc/self/exe")
        .arg(READER_COMMAND)
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let job = postcard::to_stdvec(job).map_err(io::Error::other);
    let sent = job.and_then(|job| child.stdin.take().map_or(Ok(()), |mut it| it.write_all(&job)));
    // A process that still writes ends when its pipe is closed.
    let reply = child.stdout.take().map_or(Ok(Vec::new()), |pipe| read_reply(pipe, reserve));
    let status = child.wait()?;
    let reply = sent.and(reply)?;
    let complaint = match status.signal().and_then(Signal::from_named_raw) {
        _ if status.success() => {
            return postcard::from_bytes(&reply).map_err(io::Error::other);
        }
        Some(Signal::XCPU) => format!("takes more than {MAX_SECONDS} s to decode"),
        _ => format!("is damaged, or takes more than {} GiB to decode", MAX_MEMORY_BYTES >> 30),
    };
    Ok(Err(complaint.into()))
}

/// Takes a job from standard input, and answers on standard output.
pub fn serve_one() -> io::Result<()> {
    let limits =
        [(Resource::Core, 0), (Resource::Data, MAX_MEMORY_BYTES), (Resource::Cpu, MAX_SECONDS)];
    for (resource, limit) in limits {
        let maximum = getrlimit(resource).maximum;
        setrlimit(
            resource,
            Rlimit { current: Some(limit.min(maximum.unwrap_or(limit))), maximum },
        )?;
    }
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input)?;
    let job: Job = postcard::from_bytes(&input).map_err(io::Error::other)?;
    drop(input);
    io::stdout().write_all(&postcard::to_stdvec(&job.run()).map_err(io::Error::other)?)?;
    io::stdout().flush()
}
