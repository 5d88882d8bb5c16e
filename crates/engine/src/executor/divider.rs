//! Divides a layer's pairs among the executors, and adds up their sums.

use anyhow::{Context, Result};
use trackyard_experts::DeviceCall;
use trackyard_kernels::{Device, Routes, Sums};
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
    /// The nearest executor comes first, since the first that runs an expert gets its pairs.
    executors: Vec<Box<dyn Executor<D>>>,
    in_flight: Vec<InFlight<D>>,
}

/// A layer's result, for the combine.
pub(crate) struct Collected<'a, D: Device> {
    pub routes: &'a D::Routes,
    pub sums: &'a D::Sums,
}

fn add_sums(total: &mut Sums, part: &Sums) {
    for (row, values) in part.rows().enumerate() {
        let Some(values) = values else {
            total.mark_faulty(row);
            continue;
        };
        for (sum, value) in total.row_mut(row).iter_mut().zip(values) {
            // An expert node may have sent any number, which must not cause a panic.
            *sum = sum.wrapping_add(*value);
        }
    }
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

    /// Returns each executor that has work, with its share of the pairs.
    fn divide(&self, device: &D, call: &DeviceCall<D>) -> Result<Vec<(usize, Option<Routes>)>> {
        // A lone executor takes everything, so the routes need not leave the device.
        if self.executors.len() == 1 {
            return Ok(vec![(0, None)]);
        }
        let (_, all) = device.download_call(call.input, call.routes)?;
        let empty = Routes { step_exponents: all.step_exponents.clone(), pairs: Vec::new() };
        let mut shares = vec![empty; self.executors.len()];
        for &pair in &all.pairs {
            let (layer, expert) = (call.layer, pair.expert as usize);
            let executor = self.executors.iter().position(|it| it.runs(layer, expert));
            let cause = || format!("nothing runs expert {expert} of {layer}");
            shares[executor.with_context(cause)?].pairs.push(pair);
        }
        let shares = shares.into_iter().enumerate().filter(|(_, share)| !share.pairs.is_empty());
        Ok(shares.map(|(executor, share)| (executor, Some(share))).collect())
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
        let routes = &self.in_flight[micro_batch].routes;
        let shares = self.divide(device, &DeviceCall { layer, adapters, input, routes })?;
        let InFlight { routes, sums, called } = &mut self.in_flight[micro_batch];
        called.clear();
        called.extend(shares.iter().map(|(executor, _)| executor));
        let rows = &DeviceCall { layer, adapters, input, routes };
        // The farthest executor goes first, so that it works while the nearer ones do.
        for (executor, share) in shares.into_iter().rev() {
            let call = Call { micro_batch, rows, share };
            self.executors[executor].submit(device, call, scratch, &mut sums[executor])?;
        }
        Ok(())
    }

    /// Waits for all executors' sums of a micro-batch.
    pub fn collect(&mut self, device: &D, micro_batch: usize) -> Result<Collected<'_, D>> {
        let InFlight { routes, sums, called } = &mut self.in_flight[micro_batch];
        for &executor in &*called {
            self.executors[executor].collect(device, micro_batch, &mut sums[executor])?;
        }
        let (&first, others) = called.split_first().context("the layer has no pairs")?;
        if !others.is_empty() {
            let mut total = device.download_sums(&sums[first])?.into_owned();
            for &other in others {
                add_sums(&mut total, &*device.download_sums(&sums[other])?);
            }
            device.upload_sums(&mut total, &mut sums[first])?;
        }
        Ok(Collected { routes, sums: &sums[first] })
    }

    pub fn works_unattended(&self) -> bool {
        self.executors.iter().any(|executor| executor.works_unattended())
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
