//! One bound on the memory and the connections that all clients of a server hold together.
//!
//! Each connection has an [`Account`], to which memory is charged before it is allocated. When the
//! budget runs short, connections that are waiting for their clients are closed to make room.
//! Addresses play no part, since all clients behind a load balancer have the same one.

use std::collections::{BinaryHeap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// The budget is half of the 1 GiB that clients may add to a router. The rest is left for frames on
/// their way to tracks, and for freed memory that has not been trimmed.
const BUDGET_BYTES: usize = 512 << 20;
/// The largest charge. A charge leaves its own size free, and this is under half of the budget, so
/// that it fits beside a few others.
const MAX_CHARGE_BYTES: usize = 240 << 20;
/// A charge of up to this size may close any connection that waits for its client.
const SMALL_BYTES: usize = 256 << 10;
/// A larger charge closes only connections that have waited this long, so that large requests
/// that are moving do not close each other.
const GRACE: Duration = Duration::from_millis(500);
/// An eviction looks at every connection. So that a flood does not cause one for each of its own,
/// it frees at least this fraction of all that is stalled.
const BATCH_DIVISOR: usize = 64;
/// The heap is trimmed after so much has been charged, if so much has also been held at once.
const TRIM_BYTES: usize = 32 << 20;

/// Why memory could not be charged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoRoom {
    /// Others hold the memory now.
    Busy,
    /// The charge would not fit even if nothing else were held.
    TooLarge { bytes: usize, most: usize },
}

/// What a connection can be waiting for its client to do.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    Send,
    Read,
}

#[derive(Default)]
struct Entry {
    bytes: usize,
    /// For each kind of [`Wait`], when it began.
    waits: [Option<Instant>; 2],
    evicted: CancellationToken,
}

impl Entry {
    fn wait(&self) -> Option<(Wait, Instant)> {
        [Wait::Read, Wait::Send].into_iter().find_map(|it| Some((it, self.waits[it as usize]?)))
    }
}

/// The connections that have one kind of [`Wait`], as candidates for eviction.
#[derive(Default)]
struct Stalled {
    total_weight: usize,
    /// Each connection's weight times its nanoseconds of waiting, its id, and its weight.
    ranked: BinaryHeap<(u128, u64, usize)>,
}

#[derive(Default)]
struct Ledger {
    entries: HashMap<u64, Entry>,
    next_id: u64,
    used_bytes: usize,
    /// The sum of the charges since the heap was last trimmed, and the most that was held at once.
    charged_bytes: usize,
    peak_bytes: usize,
}

impl Ledger {
    /// Counts a charge, and returns whether the heap is due to be trimmed.
    fn count(&mut self, bytes: usize) -> bool {
        self.used_bytes += bytes;
        self.charged_bytes = self.charged_bytes.saturating_add(bytes);
        self.peak_bytes = self.peak_bytes.max(self.used_bytes);
        let is_due = self.charged_bytes.min(self.peak_bytes) >= TRIM_BYTES;
        if is_due {
            (self.charged_bytes, self.peak_bytes) = (0, self.used_bytes);
        }
        is_due
    }

    fn remove(&mut self, id: u64) {
        if let Some(entry) = self.entries.remove(&id) {
            self.used_bytes -= entry.bytes;
            entry.evicted.cancel();
        }
    }

    /// Evicts connections whose weights add up to `needed`, or none if there are too few.
    ///
    /// Each victim has the greatest weight times waiting time within the heavier of the two kinds
    /// of wait. So a flood of unfinished requests does not cost a paused reader its answer.
    fn evict(
        &mut self,
        mut needed: usize,
        grace: Duration,
        weigh: impl Fn(u64, &Entry) -> usize,
    ) -> bool {
        if needed == 0 {
            return true;
        }
        let (now, mut kinds) = (Instant::now(), <[Stalled; 2]>::default());
        for (&id, entry) in &self.entries {
            let Some((wait, since)) = entry.wait() else { continue };
            let (weight, waited) = (weigh(id, entry), now - since);
            if weight > 0 && waited >= grace {
                let kind = &mut kinds[wait as usize];
                kind.total_weight += weight;
                kind.ranked.push((weight as u128 * waited.as_nanos(), id, weight));
            }
        }
        let stalled_weight: usize = kinds.iter().map(|kind| kind.total_weight).sum();
        if stalled_weight < needed {
            return false;
        }
        needed = needed.max(stalled_weight / BATCH_DIVISOR);
        while needed > 0
            && let Some(kind) = kinds.iter_mut().max_by_key(|kind| kind.total_weight)
            && let Some((_, id, weight)) = kind.ranked.pop()
        {
            kind.total_weight -= weight;
            needed = needed.saturating_sub(weight);
            self.remove(id);
        }
        true
    }
}

pub(super) struct Budget {
    ledger: Mutex<Ledger>,
    most_connections: usize,
    pub trim_is_due: Notify,
}

impl Budget {
    pub fn new(most_connections: usize) -> Arc<Self> {
        Arc::new(Self { ledger: Mutex::default(), most_connections, trim_is_due: Notify::new() })
    }

    /// Opens an account with a first charge. Fails while all room is taken by requests that move.
    pub fn open(self: &Arc<Self>, bytes: usize) -> Result<Charge, NoRoom> {
        let mut ledger = self.ledger.lock();
        let excess = (ledger.entries.len() + 1).saturating_sub(self.most_connections);
        if !ledger.evict(excess, Duration::ZERO, |_, _| 1) {
            return Err(NoRoom::Busy);
        }
        let account = self.add_account(&mut ledger);
        drop(ledger);
        account.charge(bytes)
    }

    fn add_account(self: &Arc<Self>, ledger: &mut Ledger) -> Account {
        ledger.next_id += 1;
        let evicted = ledger.entries.entry(ledger.next_id).or_default().evicted.clone();
        Account(Arc::new(AccountInner { budget: self.clone(), id: ledger.next_id, evicted }))
    }
}

struct AccountInner {
    budget: Arc<Budget>,
    id: u64,
    evicted: CancellationToken,
}

impl Drop for AccountInner {
    fn drop(&mut self) {
        self.budget.ledger.lock().remove(self.id);
    }
}

/// One connection's part of the budget. Every request has it as an extension.
#[derive(Clone)]
pub struct Account(Arc<AccountInner>);

impl Account {
    /// Returns an account with a budget to itself, for work that no connection has asked for.
    pub fn separate() -> Self {
        let budget = Budget::new(1);
        budget.add_account(&mut budget.ledger.lock())
    }

    /// Returns a charge of no bytes, which can grow.
    pub fn nothing(&self) -> Charge {
        Charge { account: self.clone(), bytes: 0 }
    }

    pub fn charge(&self, bytes: usize) -> Result<Charge, NoRoom> {
        let mut charge = self.nothing();
        charge.grow(bytes).map(|()| charge)
    }

    /// Charges for bytes that exist already, beyond the budget if no room can be made.
    pub(super) fn hold(&self, bytes: Bytes) -> Bytes {
        let mut charge = self.nothing();
        charge.add(bytes.len(), 0, Duration::ZERO, true);
        charge.attach(bytes)
    }

    /// Notes since when the connection has been waiting for its client, or that it no longer does.
    pub(super) fn set_wait(&self, wait: Wait, since: Option<Instant>) {
        if let Some(entry) = self.0.budget.ledger.lock().entries.get_mut(&self.0.id) {
            entry.waits[wait as usize] = since;
        }
    }

    /// Completes when the connection must close to make room.
    pub(super) async fn evicted(&self) {
        self.0.evicted.cancelled().await;
    }
}

/// Memory that counts against the budget until this is dropped.
pub struct Charge {
    account: Account,
    bytes: usize,
}

impl Charge {
    pub fn account(&self) -> &Account {
        &self.account
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds to the charge. A charge must leave as much free as its own size. So however many large
    /// requests there are, a smaller one finds room.
    pub fn grow(&mut self, more: usize) -> Result<(), NoRoom> {
        let (bytes, most) = (self.bytes.saturating_add(more), MAX_CHARGE_BYTES);
        if bytes > most {
            return Err(NoRoom::TooLarge { bytes, most });
        }
        let grace = if bytes <= SMALL_BYTES { Duration::ZERO } else { GRACE };
        self.add(more, bytes, grace, false).then_some(()).ok_or(NoRoom::Busy)
    }

    /// Moves up to `bytes` into a charge of their own.
    pub fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { account: self.account.clone(), bytes }
    }

    /// Keeps the charge for as long as anything refers to `bytes`.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(ChargedBytes { bytes, _charge: self })
    }

    fn add(&mut self, more: usize, spare: usize, grace: Duration, may_overdraw: bool) -> bool {
        let AccountInner { budget, id, .. } = &*self.account.0;
        let ledger = &mut *budget.ledger.lock();
        let excess = (ledger.used_bytes + more + spare).saturating_sub(BUDGET_BYTES);
        let weigh = |other, entry: &Entry| if other == *id { 0 } else { entry.bytes };
        let fits = ledger.entries.contains_key(id) && ledger.evict(excess, grace, weigh);
        let Some(entry) = ledger.entries.get_mut(id).filter(|_| fits || may_overdraw) else {
            return false;
        };
        entry.bytes += more;
        if ledger.count(more) {
            budget.trim_is_due.notify_one();
        }
        self.bytes += more;
        true
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let ledger = &mut *self.account.0.budget.ledger.lock();
        // An evicted account's charges were all returned when it was evicted.
        if let Some(entry) = ledger.entries.get_mut(&self.account.0.id) {
            entry.bytes -= self.bytes;
            ledger.used_bytes -= self.bytes;
        }
    }
}

struct ChargedBytes {
    bytes: Bytes,
    _charge: Charge,
}

impl AsRef<[u8]> for ChargedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn stalled(budget: &Arc<Budget>, bytes: usize, wait: Wait, seconds: u64) -> Charge {
        let charge = budget.open(bytes).unwrap();
        charge.account.set_wait(wait, Some(Instant::now() - Duration::from_secs(seconds)));
        charge
    }

    fn is_evicted(charge: &Charge) -> bool {
        charge.account.0.evicted.is_cancelled()
    }

    #[test]
    fn large_charges_leave_room_for_smaller_ones() {
        let budget = Budget::new(usize::MAX);
        let mut held = Vec::new();
        for bytes in [100 * MIB, 10 * MIB, MIB, 1000] {
            let before = held.len();
            held.extend(std::iter::from_fn(|| budget.open(bytes).ok()));
            assert!(held.len() > before);
        }
        assert!(held.iter().map(Charge::bytes).sum::<usize>() <= BUDGET_BYTES);
        drop(held);
        let ledger = budget.ledger.lock();
        assert_eq!((ledger.used_bytes, ledger.entries.len()), (0, 0));
    }

    #[test]
    fn a_charge_that_can_never_fit_says_so() {
        let refusal = Account::separate().charge(240 * MIB + 1).err();
        assert_eq!(refusal, Some(NoRoom::TooLarge { bytes: 240 * MIB + 1, most: 240 * MIB }));
    }

    #[test]
    fn eviction_takes_the_most_memory_for_the_longest_time_and_no_more() {
        let budget = Budget::new(usize::MAX);
        let held = [(1, 60), (100, 2), (100, 5), (100, 3)]
            .map(|(size, seconds)| stalled(&budget, size * MIB, Wait::Read, seconds));
        let _new = budget.open(150 * MIB).unwrap();
        assert_eq!(held.each_ref().map(is_evicted), [false, false, true, false]);
        drop(held);
        assert_eq!(budget.ledger.lock().used_bytes, 150 * MIB);
    }

    #[test]
    fn nobody_is_evicted_in_vain_or_while_moving() {
        let budget = Budget::new(usize::MAX);
        let waiting = stalled(&budget, MIB, Wait::Send, 9);
        let moving = budget.open(240 * MIB).unwrap();
        assert_eq!(budget.open(200 * MIB).err(), Some(NoRoom::Busy));
        assert!(!is_evicted(&waiting) && !is_evicted(&moving));
    }

    #[test]
    fn a_flood_of_connections_evicts_its_own_oldest_and_spares_a_paused_reader() {
        let budget = Budget::new(10);
        let reader = stalled(&budget, MIB, Wait::Read, 60);
        let flood: Vec<_> = (0..30).map(|it| stalled(&budget, 1, Wait::Send, 30 - it)).collect();
        assert!(!is_evicted(&reader));
        assert!(flood.iter().map(is_evicted).eq((0..30).map(|it| it < 21)));
    }
}
