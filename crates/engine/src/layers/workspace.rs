//! All that a layer part may use beside its own weights.

use std::sync::Arc;

use trackyard_kernels::Device;

use super::products::Products;
use crate::cache::CacheStore;
use crate::executor::Divider;

pub(crate) struct Workspace<D: Device> {
    pub device: Arc<D>,
    pub caches: CacheStore<D>,
    pub executors: Divider<D>,
    pub products: Products<D>,
    /// A part may use these buffers as it likes. They keep nothing from one part to the next.
    pub buffers: [D::Rows; 6],
}

impl<D: Device> Workspace<D> {
    pub fn new(device: Arc<D>, caches: CacheStore<D>, executors: Divider<D>) -> Self {
        let products = Products::new(device.clone());
        Self { device, caches, executors, products, buffers: Default::default() }
    }

    pub fn free_buffers(&mut self) {
        self.products = Products::new(self.device.clone());
        self.buffers = Default::default();
        self.executors.free_buffers();
    }
}
