//! Checks the operations on several residual streams.

use anyhow::Result;
use trackyard_kernels::{Balance, Connections, Device, Mixing, Tensor};

use super::checker::{Checker, compare};
use crate::data::{random, rows};

const ROWS: usize = 3;

fn mix<D: Device>(device: &D, streams: usize, width: usize) -> Result<Vec<f32>> {
    let vector =
        |seed, count| device.load_vector(&Tensor::from_floats(&random(seed, count), count)?);
    let some_rows = |seed, width| rows(device, &random(seed, ROWS * width), width);
    let (settings, count) =
        (Balance { streams, iterations: 5, epsilon: 1e-3 }, (2 + streams) * streams);
    let [mut all, mut head] = [(); 2].map(|()| Connections::<D::Rows>::default());
    device.balance(
        &some_rows(1, count)?,
        &vector(2, count)?,
        &vector(3, 3)?,
        settings,
        &mut all,
    )?;
    device.balance(
        &some_rows(4, streams)?,
        &vector(5, streams)?,
        &vector(6, 1)?,
        settings,
        &mut head,
    )?;

    let (state, mut mixed) = (some_rows(7, streams * width)?, some_rows(8, streams * width)?);
    let (mut merged, mut gates) = (some_rows(9, width)?, D::Rows::default());
    device.add_mixed(&state, Mixing::ByRow(&all.read), width, &mut merged)?;
    device.add_mixed(&state, Mixing::ByRow(&all.mix), width, &mut mixed)?;
    device.add_mixed(&merged, Mixing::ByRow(&all.write), width, &mut mixed)?;
    device.match_streams([&state, &mixed], width, &mut gates)?;
    device.add_mixed(&mixed, Mixing::Even(0.3), width, &mut merged)?;
    for weights in [&gates, &head.read] {
        device.add_mixed(&mixed, Mixing::ByRow(weights), width, &mut merged)?;
    }
    Ok(device.download_rows(&merged)?)
}

pub(super) fn check<D: Device>(checker: &mut Checker<D>) -> Result<()> {
    compare!(checker, "residual streams", 1e-5, |d| [mix(d, 4, 300)?, mix(d, 7, 13)?].concat());
    Ok(())
}
