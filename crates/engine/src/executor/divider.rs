//! Divides a layer's pairs among the executors, and adds up their sums.

use anyhow::{Context, Result, bail};
use trackyard_experts::DeviceCall;
use trackyard_kernels::{Device, Routes};
use trackyard_model::LayerId;

use super::call::{Call, Executor, LocalShards};

/// A micro-batch's buffers, from the gate until its sums are combined.
struct InFlight<D: Device> {
    routes: D::Routes,
    /// One buffer for each executor.
    sums: Vec<D::Sums>,
    /// The executors that have got pairs.
    called: Vec<usize>,
}

pub(crate) struct Divider<D: Device> {
    /// The nearest executor comes first, since each takes its pairs from what is left.
    executors: Vec<Box<dyn Executor<D>>>,
    in_flight: Vec<InFlight<D>>,
}

/// A layer's result, for the combine.
pub(crate) struct Collected<'a, D: Device> {
    pub routes: &'a D::Routes,
    pub sums: &'a D::Sums,
}

impl<D: Device> Divider<D> {
    pub fn new(executors: Vec<Box<dyn Executor<D>>>) -> Self {
        Self { executors, in_flight: Vec::new() }
    }

    /// Returns the buffer in which the gate leaves a micro-batch's routes.
    pub fn routes(&mut self, micro_batch: usize) -> &mut D::Routes {
        while self.in_flight.len() <= micro_batch {
            let sums = self.executors.iter().map(|_| Default::default()).collect();
            self.in_flight.push(InFlight { routes: Default::default(), sums, called: Vec::new() });
        }
        &mut self.in_flight[micro_batch].routes
    }

    /// Starts on the pairs in the micro-batch's [routes](Self::routes).
    pub fn submit(
        &mut self,
        device: &D,
        micro_batch: usize,
        layer: LayerId,
        adapters: &[Option<u32>],
        input: &D::Operand,
        scratch: &mut D::Scratch,
    ) -> Result<()> {
        let InFlight { routes, sums, called } = &mut self.in_flight[micro_batch];
        let rows = &DeviceCall { layer, adapters, input, routes };
        called.clear();
        // A lone executor takes everything, so the routes need not leave the device.
        if let [only] = &mut self.executors[..] {
            called.push(0);
            return only.submit(
                device,
                Call { micro_batch, rows, share: None },
                scratch,
                &mut sums[0],
            );
        }
        let (input, all) = device.download_call(input, routes)?;
        let Routes { step_exponents, pairs: mut left } = all.into_owned();
        let shares: Vec<_> =
            self.executors.iter_mut().map(|it| it.take_pairs(rows, &mut left)).collect();
        if let Some(pair) = left.first() {
            bail!("nothing runs expert {} of {layer}", pair.expert);
        }
        // The farthest executor goes first, so that it works while the nearer ones do.
        for (index, pairs) in shares.into_iter().enumerate().rev().filter(|it| !it.1.is_empty()) {
            let share = Some((&*input, Routes { step_exponents: step_exponents.clone(), pairs }));
            called.push(index);
            self.executors[index].submit(
                device,
                Call { micro_batch, rows, share },
                scratch,
                &mut sums[index],
            )?;
        }
        Ok(())
    }

    /// Waits for all executors' sums of a micro-batch.
    pub fn collect(&mut self, device: &D, micro_batch: usize) -> Result<Collected<'_, D>> {
        let InFlight { routes, sums, called } = &mut self.in_flight[micro_batch];
        // Executors that need this thread go first, so that the others work meanwhile.
        called.sort_by_key(|&index| self.executors[index].works_unattended());
        for &index in &*called {
            self.executors[index].collect(device, micro_batch, &mut sums[index])?;
        }
        let (&first, others) = called.split_first().context("the layer has no pairs")?;
        for &other in others {
            let [total, part] = sums.get_disjoint_mut([first, other])?;
            device.add_sums(total, part)?;
        }
        Ok(Collected { routes, sums: &sums[first] })
    }

    /// Returns whether any pairs run elsewhere than on the track's device.
    pub fn leaves_device(&self) -> bool {
        self.executors.iter().any(|it| it.works_unattended() || it.origin().is_some())
    }

    pub fn leave_room(&mut self, kv_bytes: u64) {
        self.executors.iter_mut().for_each(|executor| executor.leave_room(kv_bytes));
    }

    pub fn micro_batches(&self, rows: usize) -> usize {
        self.executors.iter().map(|executor| executor.micro_batches(rows)).max().unwrap_or(1)
    }

    pub fn round_trip_seconds(&self) -> f64 {
        self.executors.iter().map(|executor| executor.round_trip_seconds()).fold(0.0, f64::max)
    }

    pub fn local_shards(&self) -> Vec<LocalShards> {
        self.executors.iter().filter_map(|executor| executor.local_shards()).collect()
    }

    pub fn rest(&mut self) {
        self.executors.iter_mut().for_each(|executor| executor.rest());
    }

    pub fn free_buffers(&mut self) {
        self.in_flight = Vec::new();
        self.executors.iter_mut().for_each(|executor| executor.free_buffers());
    }
}
