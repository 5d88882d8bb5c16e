//! Copies the pages of cached prefixes out of an engine and into it, between two steps.
//!
//! A page's bytes have each follower's part behind its length as a u32, and then the lead's part.

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};
use trackyard_generation::PageName;
use trackyard_kernels::Device;

use crate::engine::Engine;
use crate::group::{Group, abort};
use crate::step::PageCopy;

fn join(followers: Vec<Bytes>, own: Vec<u8>) -> Bytes {
    if followers.is_empty() {
        return own.into();
    }
    let mut all = Vec::new();
    for part in followers {
        all.extend((part.len() as u32).to_le_bytes());
        all.extend(part);
    }
    all.extend(own);
    all.into()
}

/// Takes the parts of so many followers off the front of a page.
fn split(page: &mut Bytes, followers: usize) -> Result<Vec<Bytes>> {
    let next = |_| {
        let length = page.try_get_u32_le().context("a page lacks a follower's part")? as usize;
        ensure!(length <= page.len(), "a page is cut short");
        Ok(page.split_to(length))
    };
    (0..followers).map(next).collect()
}

impl<D: Device> Engine<D> {
    /// Returns the bytes of a page, if the prefix cache has it.
    pub fn export_page(
        &mut self,
        name: PageName,
        group: &mut dyn Group<D>,
    ) -> Result<Option<Bytes>> {
        self.enter(group)?;
        let Some((pool, page)) = self.scheduler.pin_page(name) else { return Ok(None) };
        let copy = PageCopy { moves: self.scheduler.take_moves(), pool, page };
        let own = self.forward.export_page(&copy);
        let joined = own.and_then(|own| Ok(join(group.export_page(&copy)?, own)));
        self.scheduler.unpin_page(pool, page, None);
        joined.map(Some).or_else(|error| abort(group, error).map(|_| None))
    }

    /// Puts a page into the prefix cache, unless running sequences leave no room for it.
    pub fn import_page(
        &mut self,
        name: PageName,
        mut bytes: Bytes,
        group: &mut dyn Group<D>,
    ) -> Result<()> {
        self.enter(group)?;
        let Ok(parts) = split(&mut bytes, self.plan.rank.nodes - 1) else { return Ok(()) };
        let Some((pool, page)) = self.scheduler.pin_new_page(name) else { return Ok(()) };
        let copy = PageCopy { moves: self.scheduler.take_moves(), pool, page };
        let written = self.forward.import_page(&copy, &bytes);
        let written = written.and_then(|()| group.import_page(&copy, parts));
        self.scheduler.unpin_page(pool, page, written.is_ok().then_some(name));
        written.or_else(|error| abort(group, error).map(drop))
    }

    /// Makes these pages the last to be evicted, and the `outdated` ones the first.
    pub fn keep_pages(&mut self, names: &[PageName], outdated: &[PageName]) {
        self.scheduler.keep_pages(names, outdated);
        self.report();
    }
}
