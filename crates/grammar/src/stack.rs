//! Threads with enough stack for llguidance.

/// The stack that a grammar's trial gets. A compilation for use gets twice as much.
pub(crate) const STACK_BYTES: usize = 32 << 20;

/// Runs `work` on a thread with this much stack, since llguidance compiles by recursion.
pub(crate) fn with_stack<T: Send>(
    bytes: usize,
    work: impl FnOnce() -> T + Send,
) -> std::io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(bytes);
        thread.spawn_scoped(scope, work)?.join().map_err(|_| std::io::Error::other("it crashed"))
    })
}
