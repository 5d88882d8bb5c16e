//! Holds single pages while their bytes are copied to or from another place.

use trackyard_generation::PageName;

use super::Scheduler;

impl<T> Scheduler<T> {
    fn pool_of(&self, (group, _): PageName) -> Option<usize> {
        self.demand.groups.get(group).map(|group| group.pool).filter(|&it| it < self.pools.len())
    }

    /// Holds the named page on the device, and returns its pool and its number there.
    pub fn pin_page(&mut self, name: PageName) -> Option<(usize, u32)> {
        let index = self.pool_of(name)?;
        let pool = &mut self.pools[index];
        // Without room for it, a page would be lost on its way back from the host.
        let has_room = pool.free() > 0 || pool.is_in_use(name);
        Some((index, has_room.then(|| pool.share(&[name])[0])??))
    }

    /// Holds a free page for a name that the cache lacks.
    pub fn pin_new_page(&mut self, name: PageName) -> Option<(usize, u32)> {
        let index = self.pool_of(name)?;
        let pool =
            Some(&mut self.pools[index]).filter(|it| it.keeps_prefixes() && !it.has(name))?;
        Some((index, pool.take()?))
    }

    pub fn unpin_page(&mut self, pool: usize, page: u32, new_name: Option<PageName>) {
        new_name.into_iter().for_each(|name| self.pools[pool].name(page, name));
        self.pools[pool].leave(page);
    }

    /// The last of `names` are evicted first, since a prefix is of use without its end.
    pub fn keep_pages(&mut self, names: &[PageName], outdated: &[PageName]) {
        let outdated = outdated.iter().map(|name| (name, false));
        for (&name, is_likely) in outdated.chain(names.iter().rev().map(|name| (name, true))) {
            if let Some(pool) = self.pool_of(name) {
                self.pools[pool].refresh(name, is_likely);
            }
        }
    }
}
