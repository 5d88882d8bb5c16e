//! Groups the caches that layers declare, and gives each group a pool of pages.
//!
//! Layers with equal declarations give up their pages together, so they can share a page table.
//! They are cut into runs of one length, each of which is a group, and the n-th layers of all runs
//! share a device cache. A page is then the same size in every group of one format, and one pool
//! serves them all. All recurrent layers form one last group, in which a page is a whole state.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use trackyard_kernels::{Device, KvFormat, PageFormat};
use trackyard_model::{CacheSpec, LayerCache, ModelSpec, Retention};

/// Layers for which a sequence has one page table, or one state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CacheGroup {
    pub retention: Retention,
    pub pool: usize,
}

/// A device's buffer with one page for each page of a pool.
#[derive(Clone, Copy)]
pub(crate) struct DeviceCache {
    pub format: PageFormat,
    pub pool: usize,
    /// Whether a later layer reads what its owner has written.
    pub is_shared: bool,
}

/// Where one layer finds one of its caches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CacheSlot {
    /// An index of [`CacheLayout::groups`].
    pub group: usize,
    /// An index of [`CacheLayout::caches`].
    pub cache: usize,
    pub retention: Retention,
}

/// Hands out a layer's slots in the order in which its spec declares its caches.
pub(crate) struct CacheSlots<'a>(&'a [CacheSlot]);

impl<'a> CacheSlots<'a> {
    pub fn new(slots: &'a [CacheSlot]) -> Self {
        Self(slots)
    }

    pub fn take(&mut self) -> Result<CacheSlot> {
        self.0.split_off_first().copied().context("a layer has not declared one of its caches")
    }
}

#[derive(Clone, Default)]
pub(crate) struct CacheLayout {
    /// All nodes of a track group have the same groups, since they run the same steps.
    pub groups: Vec<CacheGroup>,
    /// The device caches of this node's tracks.
    pub caches: Vec<DeviceCache>,
    /// The slots of each of this node's tracks, in the order of [`ModelSpec::caches`].
    slots: BTreeMap<usize, Vec<CacheSlot>>,
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// The layout of one track's caches that have a row for each position.
#[derive(Default)]
struct Paged {
    groups: Vec<CacheGroup>,
    /// Each pool's format, and the number of layers in each of its groups.
    pools: Vec<(PageFormat, usize)>,
    /// Each layer's group, and its place in that group.
    places: Vec<(usize, usize)>,
}

impl Paged {
    fn of(declared: &[LayerCache]) -> Self {
        let own = declared.iter().filter_map(|cache| cache.own());
        let specs: Vec<_> = own.filter(|spec| spec.retention != Retention::Snapshot).collect();
        let count = |spec: &CacheSpec| specs.iter().filter(|other| *other == spec).count();
        let only_has_windows = |format: PageFormat| {
            !specs.iter().any(|spec| spec.format == format && spec.retention == Retention::All)
        };
        // Routers ask only the first group for a prefix, and a window's pages are evicted sooner.
        let mut order: Vec<_> = (0..specs.len()).collect();
        order.sort_by_cached_key(|&layer| only_has_windows(specs[layer].format));
        let mut paged = Self { places: vec![(0, 0); specs.len()], ..Self::default() };
        for (layer, spec) in order.into_iter().map(|layer| (layer, &specs[layer])) {
            let known = paged.pools.iter().position(|(format, _)| *format == spec.format);
            let pool = known.unwrap_or_else(|| {
                let counts = specs.iter().filter(|other| other.format == spec.format).map(count);
                paged.pools.push((spec.format, counts.fold(0, greatest_common_divisor)));
                paged.pools.len() - 1
            });
            let previous = specs[..layer].iter().rposition(|other| other == spec);
            let place = match previous.map(|previous| paged.places[previous]) {
                Some((group, place)) if place + 1 < paged.pools[pool].1 => (group, place + 1),
                _ => {
                    paged.groups.push(CacheGroup { retention: spec.retention, pool });
                    (paged.groups.len() - 1, 0)
                }
            };
            paged.places[layer] = place;
        }
        paged
    }
}

impl CacheLayout {
    /// Lays out the caches of a node that runs `own_tracks`.
    pub fn of(spec: &ModelSpec, own_tracks: Range<usize>, kv_format: KvFormat) -> Result<Self> {
        let declared: Vec<_> = (0..spec.tracks()).map(|it| spec.caches(it).collect()).collect();
        let mut layout = Self::new(&declared, own_tracks)?;
        let changes = |cache: &DeviceCache| kv_format.apply(cache.format) != cache.format;
        ensure!(
            kv_format == KvFormat::F16 || layout.caches.iter().any(changes),
            "--kv-format q8 is not for a model whose attention is all latent or sparse"
        );
        layout.caches.iter_mut().for_each(|cache| cache.format = kv_format.apply(cache.format));
        Ok(layout)
    }

    /// Lays out one cache that keeps all positions, for the image encoder.
    pub fn single(format: PageFormat) -> Result<Self> {
        Self::new(&[vec![LayerCache::Own(CacheSpec { format, retention: Retention::All })]], 0..1)
    }

    fn new(declared: &[Vec<LayerCache>], own_tracks: Range<usize>) -> Result<Self> {
        let first = Paged::of(&declared[0]);
        let state_group = CacheGroup { retention: Retention::Snapshot, pool: first.pools.len() };
        let mut layout = Self { groups: first.groups.clone(), ..Self::default() };
        let mut own = declared.iter().flatten().filter_map(|cache| cache.own());
        if own.any(|spec| spec.retention == Retention::Snapshot) {
            layout.groups.push(state_group);
        }
        for track in own_tracks {
            let paged = Paged::of(&declared[track]);
            ensure!(!paged.groups.is_empty(), "track {track} has no attention");
            ensure!(paged.groups == first.groups, "track {track} has other caches than track 0");
            let slots = layout.add_track(&declared[track], &paged)?;
            layout.slots.insert(track, slots);
        }
        Ok(layout)
    }

    fn add_track(&mut self, declared: &[LayerCache], paged: &Paged) -> Result<Vec<CacheSlot>> {
        let mut first_caches = Vec::new();
        for (pool, &(format, layers)) in paged.pools.iter().enumerate() {
            first_caches.push(self.caches.len());
            self.caches.extend(vec![DeviceCache { format, pool, is_shared: false }; layers]);
        }
        let mut slots: Vec<CacheSlot> = Vec::new();
        let mut paged_layers = 0;
        for (layer, &cache) in declared.iter().enumerate() {
            let slot = match cache {
                LayerCache::Shared(owner) => {
                    let cause = || format!("layer {layer} cannot read the cache of {owner}");
                    let slot = *slots.get(owner).with_context(cause)?;
                    self.caches[slot.cache].is_shared = true;
                    slot
                }
                LayerCache::Own(CacheSpec { format, retention: Retention::Snapshot }) => {
                    let (group, cache) = (paged.groups.len(), self.caches.len());
                    let pool = paged.pools.len();
                    self.caches.push(DeviceCache { format, pool, is_shared: false });
                    CacheSlot { group, cache, retention: Retention::Snapshot }
                }
                LayerCache::Own(CacheSpec { retention, .. }) => {
                    let (group, place) = paged.places[paged_layers];
                    paged_layers += 1;
                    let cache = first_caches[paged.groups[group].pool] + place;
                    CacheSlot { group, cache, retention }
                }
            };
            slots.push(slot);
        }
        Ok(slots)
    }

    pub fn slots(&self, track: usize) -> &[CacheSlot] {
        &self.slots[&track]
    }

    /// Returns the memory that one page of each pool takes on this node.
    pub fn page_bytes(&self, device: &impl Device) -> Vec<u64> {
        let pools = self.groups.iter().map(|group| group.pool + 1).max().unwrap_or(0);
        let mut bytes = vec![0; pools];
        for cache in &self.caches {
            bytes[cache.pool] += device.cache_page_bytes(cache.format) as u64;
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use trackyard_kernels::AttentionShape;

    use super::*;

    fn attention(head_width: usize, retention: Retention) -> LayerCache {
        let format = PageFormat::attention(AttentionShape::new(4, 2, head_width, 1.0));
        LayerCache::Own(CacheSpec { format, retention })
    }

    fn places(layout: &CacheLayout, track: usize) -> Vec<(usize, usize)> {
        layout.slots(track).iter().map(|slot| (slot.group, slot.cache)).collect()
    }

    #[test]
    fn windows_and_full_layers_share_a_pool_and_no_two_layers_share_a_place() {
        let (window, full) = (attention(8, Retention::Window(20)), attention(8, Retention::All));
        let layout = CacheLayout::new(&[[window, window, full].repeat(2)], 0..1).unwrap();
        assert_eq!(places(&layout, 0), [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1), (1, 1)]);
        assert!(layout.groups.iter().all(|group| group.pool == 0));
        assert_eq!(layout.caches.len(), 2);
    }

    #[test]
    fn each_format_has_a_pool_and_a_sharing_layer_has_its_owners_place() {
        let (narrow, wide) = (attention(8, Retention::All), attention(16, Retention::All));
        let declared = vec![narrow, wide, narrow, LayerCache::Shared(1)];
        let layout = CacheLayout::new(&[declared], 0..1).unwrap();
        assert_eq!(places(&layout, 0), [(0, 0), (1, 2), (0, 1), (1, 2)]);
        let caches: Vec<_> = layout.caches.iter().map(|it| (it.pool, it.is_shared)).collect();
        assert_eq!(caches, [(0, false), (0, false), (1, true)]);
        assert!(CacheLayout::new(&[vec![narrow, LayerCache::Shared(1)]], 0..1).is_err());
    }

    #[test]
    fn a_follower_has_the_leads_groups_but_no_cache_for_the_leads_states() {
        let (full, state) = (attention(8, Retention::All), attention(8, Retention::Snapshot));
        let declared = [vec![state, full, state], vec![full]];
        let [lead, follower] = [0..1, 1..2].map(|own| CacheLayout::new(&declared, own).unwrap());
        assert_eq!(places(&lead, 0), [(1, 1), (0, 0), (1, 2)]);
        assert_eq!((&follower.groups, follower.caches.len()), (&lead.groups, 1));
    }
}
