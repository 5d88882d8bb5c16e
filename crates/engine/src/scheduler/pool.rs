//! One pool's pages: who uses them, which prefixes they hold, and which go next.
//!
//! A full page is named by its cache group and the key of the tokens up to its end. Once no
//! sequence uses it, it is idle: it counts as free, but is found by its name until its room is
//! needed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
pub(super) use trackyard_generation::PageName as Name;

use crate::step::{Capacity, Move};

/// Idle pages may keep this part of a pool unused below them.
const GAP_PART: usize = 16;

#[derive(Clone, Copy)]
enum Place {
    Page(u32),
    /// The page is in host memory, under this key of [`Pool::on_host`].
    Host(u64),
}

/// Finds the cached prefixes of all pools. Other threads can read it, to answer routers and peers.
#[derive(Clone, Default)]
pub struct PrefixIndex(Arc<Mutex<HashMap<Name, Place>>>);

impl PrefixIndex {
    fn get(&self, name: Name) -> Option<Place> {
        self.0.lock().get(&name).copied()
    }

    pub fn has(&self, name: Name) -> bool {
        self.get(name).is_some()
    }
}

#[derive(Clone, Default)]
struct Page {
    users: u32,
    name: Option<Name>,
    /// The page's key in [`Pool::idle`].
    left_at: u64,
}

/// Hands out returned numbers first, and the lowest, so that memory beyond them is never touched.
#[derive(Default)]
struct Numbers {
    ever_used: usize,
    returned: BTreeSet<u32>,
}

impl Numbers {
    fn take(&mut self, total: usize) -> Option<u32> {
        self.returned.pop_first().or_else(|| {
            (self.ever_used < total).then(|| {
                self.ever_used += 1;
                self.ever_used as u32 - 1
            })
        })
    }

    fn taken(&self) -> usize {
        self.ever_used - self.returned.len()
    }
}

#[derive(Default)]
pub(super) struct Pool {
    pub capacity: Capacity,
    numbers: Numbers,
    pages: Vec<Page>,
    index: PrefixIndex,
    /// The idle pages and those on the host are keyed by when they were left, in ticks of `clock`.
    idle: BTreeMap<u64, u32>,
    on_host: BTreeMap<u64, (Name, u32)>,
    slots: Numbers,
    clock: u64,
    /// The copies that the device must make before the next step.
    pub moves: Vec<Move>,
    /// The pages that were left without a name, whose contents nobody needs again.
    pub released: Vec<u32>,
}

impl Pool {
    pub fn new(capacity: Capacity, index: PrefixIndex) -> Self {
        index.0.lock().clear();
        Self { capacity, index, ..Self::default() }
    }

    pub fn keeps_prefixes(&self) -> bool {
        self.capacity.idle_pages > 0
    }

    pub fn used(&self) -> usize {
        self.numbers.taken() - self.idle.len()
    }

    pub fn free(&self) -> usize {
        self.capacity.pages - self.used()
    }

    /// Returns the number of pages that hold a prefix for nobody, on the device or the host.
    pub fn kept(&self) -> usize {
        self.idle.len() + self.on_host.len()
    }

    /// Returns a page above all whose contents are still needed. Idle pages move to the host first,
    /// if they lie above many free ones.
    pub fn end(&mut self) -> usize {
        while let Some(top) = (self.numbers.ever_used as u32).checked_sub(1) {
            if !self.numbers.returned.remove(&top) {
                let Capacity { pages, host_pages, .. } = self.capacity;
                let Page { users, left_at, .. } = self.pages[top as usize];
                if users > 0 || host_pages == 0 || self.numbers.returned.len() <= pages / GAP_PART {
                    break;
                }
                self.evict_page(left_at);
            }
            self.numbers.ever_used -= 1;
        }
        self.moves
            .iter()
            .map(|each| each.page as usize + 1)
            .fold(self.numbers.ever_used, usize::max)
    }

    pub fn has(&self, name: Name) -> bool {
        self.index.get(name).is_some()
    }

    /// Returns whether a sequence holds the named page, so that sharing it costs no free one.
    pub fn is_in_use(&self, name: Name) -> bool {
        matches!(self.index.get(name), Some(Place::Page(page)) if self.pages[page as usize].users > 0)
    }

    /// Takes a free page, if there is one.
    pub fn take(&mut self) -> Option<u32> {
        let page = self.numbers.take(self.capacity.pages).or_else(|| self.evict())?;
        self.pages.resize(self.numbers.ever_used, Page::default());
        self.pages[page as usize].users = 1;
        Some(page)
    }

    /// Takes the pages with these names, as far as they exist and there is room for them.
    pub fn share(&mut self, names: &[Name]) -> Vec<Option<u32>> {
        // All are secured first, since making room for one could evict another.
        let (mut pages, mut slots) = (vec![None; names.len()], Vec::new());
        for (at, &name) in names.iter().enumerate() {
            match self.index.get(name) {
                Some(Place::Page(page)) => {
                    let state = &mut self.pages[page as usize];
                    self.idle.remove(&std::mem::take(&mut state.left_at));
                    state.users += 1;
                    pages[at] = Some(page);
                }
                Some(Place::Host(left_at)) => {
                    self.index.0.lock().remove(&name);
                    slots.extend(self.on_host.remove(&left_at).map(|(_, slot)| (at, slot)));
                }
                None => {}
            }
        }
        // This loop is separate from the next, so that the device makes all copies to the host in
        // one go.
        slots.iter().for_each(|&(at, _)| pages[at] = self.take());
        for (at, slot) in slots {
            self.slots.returned.insert(slot);
            if let Some(page) = pages[at] {
                self.moves.push(Move { page, slot, to_host: false });
                self.name(page, names[at]);
            }
        }
        pages
    }

    /// Names a page. An older copy loses the name, since it would be evicted before its successors.
    pub fn name(&mut self, page: u32, name: Name) {
        self.forget(name);
        self.index.0.lock().insert(name, Place::Page(page));
        self.pages[page as usize].name = Some(name);
    }

    pub fn forget(&mut self, name: Name) {
        let place = self.index.0.lock().remove(&name);
        match place {
            Some(Place::Page(page)) => {
                let state = &mut self.pages[page as usize];
                state.name = None;
                self.numbers.returned.extend(self.idle.remove(&std::mem::take(&mut state.left_at)));
            }
            Some(Place::Host(left_at)) => {
                self.slots.returned.extend(self.on_host.remove(&left_at).map(|(_, slot)| slot));
            }
            None => {}
        }
    }

    /// Gives up a page. Idle pages are evicted in the order in which they are left.
    pub fn leave(&mut self, page: u32) {
        self.leave_as(page, true);
    }

    /// Gives up a page. One that is not likely to be used again is evicted before all that are.
    pub fn leave_as(&mut self, page: u32, is_likely: bool) {
        let state = &mut self.pages[page as usize];
        state.users -= 1;
        match (state.users, state.name) {
            (1.., _) => {}
            (0, None) => {
                self.numbers.returned.insert(page);
                self.released.push(page);
            }
            (0, Some(_)) => {
                self.clock += 1;
                state.left_at = u64::from(is_likely) << 63 | self.clock;
                self.idle.insert(state.left_at, page);
                if self.idle.len() > self.capacity.idle_pages {
                    let evicted = self.evict();
                    self.numbers.returned.extend(evicted);
                }
            }
        }
    }

    /// Treats an idle page on the device as if it had just been left.
    pub fn refresh(&mut self, name: Name, is_likely: bool) {
        if let Some(Place::Page(page)) = self.index.get(name) {
            let state = &mut self.pages[page as usize];
            self.idle.remove(&std::mem::take(&mut state.left_at));
            state.users += 1;
            self.leave_as(page, is_likely);
        }
    }

    fn evict(&mut self) -> Option<u32> {
        self.evict_page(*self.idle.first_key_value()?.0)
    }

    /// Evicts the idle page that has this key.
    fn evict_page(&mut self, left_at: u64) -> Option<u32> {
        let page = self.idle.remove(&left_at)?;
        let name = std::mem::take(&mut self.pages[page as usize]).name?;
        let mut index = self.index.0.lock();
        index.remove(&name);
        let slot = self.slots.take(self.capacity.host_pages).or_else(|| {
            let (_, (oldest, slot)) = self.on_host.pop_first()?;
            index.remove(&oldest);
            Some(slot)
        });
        if let Some(slot) = slot {
            self.moves.push(Move { page, slot, to_host: true });
            self.on_host.insert(left_at, (name, slot));
            index.insert(name, Place::Host(left_at));
        }
        Some(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_page_above_many_free_ones_moves_to_the_host() {
        let capacity = Capacity { pages: 32, idle_pages: 8, host_pages: 8 };
        let (mut pool, name) = (Pool::new(capacity, PrefixIndex::default()), Name::default());
        (0..30).for_each(|page| assert_eq!(pool.take(), Some(page)));
        pool.name(29, name);
        pool.leave(29);
        assert!(pool.end() == 30 && pool.moves.is_empty());
        (3..29).for_each(|page| pool.leave(page));
        assert_eq!(pool.end(), 30, "the page is needed until it has been copied");
        assert!(matches!(pool.moves[..], [Move { page: 29, to_host: true, .. }]));
        pool.moves.clear();
        assert_eq!((pool.end(), pool.share(&[name])), (3, vec![Some(3)]));
    }
}
