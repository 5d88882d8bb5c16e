//! Compiles one grammar in a process with limits. A small schema can ask llguidance for any time,
//! memory or stack, and nothing but the end of its process stops a compilation.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use bytesize::ByteSize;
use llguidance::Logger;
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::earley::{Parser, SlicedBiasComputer};
use llguidance::toktrie::ApproximateTokEnv;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_blocking;
use trackyard_privacy::Privacy;

use crate::errors::{LIKELY_CAUSES, guarded};
use crate::stack::{STACK_BYTES, with_stack};

/// The subcommand that calls [`serve_one`]. With `--private`, it hardens its process first.
pub const TRIAL_COMMAND: &str = "try-grammar";
/// The limit on one trial's CPU time. A thousand tools with ten parameters each take about half of
/// this.
const MAX_CPU_SECONDS: u64 = 3;
/// The unit of a process's times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

/// A grammar to try.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub lark: String,
    /// The bodies of the rules that a client wrote, which are tried alone if the whole fails.
    pub parts: Vec<Range<usize>>,
}

/// Why a grammar does not compile.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    /// The first of [`Job::parts`] that fails alone.
    pub part: Option<usize>,
    pub cause: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Outcome {
    /// The grammar compiled, and took this many bytes at its peak.
    Compiled(u64),
    Refused(Fault),
    /// The compilation needed more than this many bytes.
    OutOfMemory(u64),
    OutOfTime,
}

impl Outcome {
    pub fn verdict(self) -> Result<u64, Fault> {
        let limit = match self {
            Self::Compiled(bytes) => return Ok(bytes),
            Self::Refused(fault) => return Err(fault),
            Self::OutOfMemory(bytes) => format!("{} of memory", ByteSize(bytes)),
            Self::OutOfTime => format!("{MAX_CPU_SECONDS} s"),
        };
        let cause = format!("it takes more than {limit} to compile; {LIKELY_CAUSES}");
        Err(Fault { part: None, cause })
    }
}

/// Does the part of a compilation that needs no vocabulary. llguidance's fuel bounds the rest.
fn compile(lark: String) -> Result<(), String> {
    guarded(|| {
        let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(lark));
        let (limits, slices) = (ParserLimits::default(), SlicedBiasComputer::general_slices());
        let grammar = grammar.to_cgrammar(None, &mut Logger::new(0, 0), limits.clone(), slices)?;
        Parser::new(ApproximateTokEnv::single_byte_env(), grammar, limits, Default::default())?;
        Ok(())
    })
}

impl Job {
    /// Tries the grammar in this process, without limits.
    pub fn run(&self) -> Result<(), Fault> {
        let Err(cause) = compile(self.lark.clone()) else { return Ok(()) };
        let own = self.parts.iter().enumerate().find_map(|(index, part)| {
            let cause = compile(format!("start: {}", self.lark.get(part.clone())?)).err()?;
            Some(Fault { part: Some(index), cause })
        });
        Err(own.unwrap_or(Fault { part: None, cause }))
    }
}

/// Reads one of the sizes in this process's status.
fn own_bytes(name: &str) -> io::Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"));
    let kibibytes = value.and_then(|value| value.trim().parse::<u64>().ok());
    Ok(kibibytes.ok_or_else(|| io::Error::other(format!("/proc has no {name}")))? << 10)
}

/// Takes a job from the socket that is standard input, and answers on it.
pub fn serve_one() -> io::Result<()> {
    // The standard streams have buffers that are never freed, and so would never be wiped.
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut input = Vec::new();
    socket.read_to_end(&mut input)?;
    let (job, most_bytes): (Job, u64) = postcard::from_bytes(&input).map_err(io::Error::other)?;
    let data_bytes = own_bytes("VmData:")? + STACK_BYTES as u64 + most_bytes;
    let limits =
        [(Resource::Core, 0), (Resource::Data, data_bytes), (Resource::Cpu, MAX_CPU_SECONDS)];
    for (resource, limit) in limits {
        let maximum = getrlimit(resource).maximum;
        let current = Some(limit.min(maximum.unwrap_or(limit)));
        setrlimit(resource, Rlimit { current, maximum })?;
    }
    let before = own_bytes("RssAnon:")?;
    let compiled = with_stack(STACK_BYTES, || job.run())?;
    let peak = own_bytes("VmHWM:")?.saturating_sub(own_bytes("RssFile:")? + before);
    let outcome = match compiled {
        Ok(()) if peak <= most_bytes => Outcome::Compiled(peak),
        Ok(()) => Outcome::OutOfMemory(most_bytes),
        Err(fault) => Outcome::Refused(fault),
    };
    socket.write_all(&postcard::to_stdvec(&outcome).map_err(io::Error::other)?)
}

/// A process that runs [`serve_one`]. Dropping this kills it.
pub(crate) struct Process {
    pub id: u32,
    child: Option<Child>,
    socket: tokio::net::UnixStream,
}

impl Process {
    pub fn start(privacy: Privacy) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let socket = tokio::net::UnixStream::from_std(ours)?;
        // This path holds when an upgrade has replaced the file. A crash may quote the input.
        let child = Command::new("/proc/self/exe")
            .arg(TRIAL_COMMAND)
            .args(privacy.wipes_memory().then_some("--private"))
            .env_clear()
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self { id: child.id(), child: Some(child), socket })
    }

    pub async fn run(mut self, job: &Job, most_bytes: u64) -> io::Result<Outcome> {
        let input = postcard::to_stdvec(&(job, most_bytes)).map_err(io::Error::other)?;
        self.socket.write_all(&input).await?;
        self.socket.shutdown().await?;
        let mut output = Vec::new();
        self.socket.read_to_end(&mut output).await?;
        let mut child = self.child.take().ok_or(io::ErrorKind::NotFound)?;
        let status = spawn_blocking(move || child.wait()).await??;
        match status.signal().and_then(Signal::from_named_raw) {
            _ if status.success() => postcard::from_bytes(&output).map_err(io::Error::other),
            Some(Signal::XCPU) => Ok(Outcome::OutOfTime),
            // Rust aborts when an allocation fails or the stack runs out.
            Some(Signal::ABORT | Signal::SEGV) => Ok(Outcome::OutOfMemory(most_bytes)),
            _ => Err(io::Error::other(format!("its process ended with {status}"))),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            spawn_blocking(move || child.wait());
        }
    }
}

/// Completes once the process has computed for this long, however busy the machine is.
pub(crate) async fn until_spent(process_id: u32, time: Duration) {
    let spent = || {
        let stat = std::fs::read_to_string(format!("/proc/{process_id}/stat")).ok()?;
        // The user and system times are the twelfth and thirteenth fields after the name.
        let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
        Some(TICK * times.map(|ticks| ticks.parse::<u32>().ok()).sum::<Option<u32>>()?)
    };
    while spent().is_none_or(|spent| spent < time) {
        tokio::time::sleep(2 * TICK).await;
    }
}
