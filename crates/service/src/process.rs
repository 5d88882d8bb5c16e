//! The process and its surroundings: signals, threads, the host name and memory.

use std::io;
use std::net::IpAddr;

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

/// Returns a token that SIGTERM or SIGINT cancels. A second signal ends the process at once.
pub fn shutdown_signal() -> io::Result<CancellationToken> {
    let (mut term, mut int) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let token = CancellationToken::new();
    let cancel = token.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = term.recv() => {}, _ = int.recv() => {} }
            if cancel.is_cancelled() {
                std::process::exit(130);
            }
            tracing::info!("draining; a second signal stops at once");
            cancel.cancel();
        }
    });
    Ok(token)
}

/// Runs compute on its own thread, so that it never starves the network. A panic becomes an error.
pub async fn spawn_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (done, result) = oneshot::channel();
    std::thread::Builder::new().name(name.into()).spawn(move || done.send(work()).is_ok())?;
    result.await.map_err(|_| io::Error::other(format!("the {name} thread panicked")))
}

pub fn host_name() -> String {
    System::host_name().unwrap_or_default()
}

/// Returns the addresses at which other machines may reach this one.
pub fn own_addresses() -> Vec<IpAddr> {
    let working = InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING;
    let interfaces = getifaddrs().into_iter().flatten().filter(|it| it.flags.contains(working));
    let addresses = interfaces.filter_map(|it| {
        let address = it.address?;
        // A link-local address of IPv6 means nothing without the other machine's interface.
        let v6 =
            address.as_sockaddr_in6().map(|it| it.ip()).filter(|it| !it.is_unicast_link_local());
        address.as_sockaddr_in().map(|it| IpAddr::V4(it.ip())).or(v6.map(IpAddr::V6))
    });
    addresses.filter(|it| !it.is_loopback()).collect()
}

/// Returns the resident memory of this process, or 0 if the system does not say.
pub fn resident_bytes() -> u64 {
    let resident = || {
        let (mut system, pid) = (System::new(), sysinfo::get_current_pid().ok()?);
        let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
        Some(system.process(pid)?.memory())
    };
    resident().unwrap_or(0)
}

/// The memory of the machine, or of the container on it.
pub struct Memory {
    pub total_bytes: u64,
    pub available_bytes: u64,
}

impl Memory {
    pub fn detect() -> Self {
        let mut system = System::new();
        system.refresh_memory();
        let limits = sysinfo::get_current_pid().ok().and_then(|pid| {
            let (this, nothing) = (ProcessesToUpdate::Some(&[pid]), ProcessRefreshKind::nothing());
            system.refresh_processes_specifics(this, false, nothing);
            system.process(pid)?.cgroup_limits()
        });
        // Inside a container the process's own group is the root.
        let limit =
            limits.or(system.cgroup_limits()).map_or(u64::MAX, |limits| limits.total_memory);
        Self {
            total_bytes: system.total_memory().min(limit),
            available_bytes: system.available_memory().min(limit),
        }
    }
}
