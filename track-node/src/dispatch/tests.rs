//! Runs layers against made-up expert nodes, on a virtual clock.

use std::time::Duration;

use anyhow::anyhow;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use trackyard_generation::Failure;
use trackyard_kernels::{Pair, Routes, Sums};
use trackyard_model::LayerId;
use trackyard_placement::{CallId, Failover, Holder, PROBE_PAUSE, Replicas, ShardId};
use trackyard_wire::dispatch::{Call, PackedRow, Packing, Reply, Spent};

use super::layer::{Answer, Command, LayerRows, OpenLayer, Surroundings};

const EXPERTS: u32 = 6;
const WIDTH: usize = 2;
const WAIT: Duration = Duration::from_secs(3);

/// Each row's activations are its number, and it takes the experts whose bits are set.
fn layer_rows(choices: &[u8]) -> LayerRows {
    let pairs = (0..).zip(choices).flat_map(|(row, choice)| {
        let experts = (0..EXPERTS).filter(move |expert| choice >> expert & 1 == 1);
        experts.map(move |expert| Pair { row, expert, weight: expert as f32 + 1.0 })
    });
    LayerRows {
        layer: LayerId { track: 0, layer: 3 },
        width: WIDTH,
        routes: Routes { step_exponents: vec![-9; choices.len()], pairs: pairs.collect() },
        adapters: vec![None; choices.len()],
        activations: (0..choices.len() as u8).flat_map(|row| [row; WIDTH]).collect(),
    }
}

/// An expert's output shows both its row and itself, so a pair that counts twice shows too.
fn output(activation: u8, expert: u32, weight: f32) -> [i64; WIDTH] {
    [1 << (8 * expert), i64::from(activation) * weight as i64]
}

fn reply(frame: &Call) -> Reply {
    let rows = frame.rows.iter().zip(frame.activations.chunks(WIDTH)).map(|(row, input)| {
        let outputs = row.experts.iter().map(|&(it, weight)| output(input[0], it.into(), weight));
        Some(PackedRow::new(
            &outputs.fold([0; WIDTH], |a, b| [a[0] + b[0], a[1] + b[1]]),
            Packing::Bits,
        ))
    });
    Reply::Sums(rows.collect(), Spent::default())
}

fn expected(rows: &LayerRows) -> Sums {
    let mut sums = Sums::default();
    sums.reset(rows.count(), WIDTH);
    for &Pair { row, expert, weight } in &rows.routes.pairs {
        let terms = sums.row_mut(row as usize).iter_mut().zip(output(row as u8, expert, weight));
        terms.for_each(|(sum, term)| *sum += term);
    }
    sums
}

/// Puts each expert on `copies` of three nodes.
fn replicas(copies: u32) -> Replicas {
    let holder = |node: u32| {
        let experts = (0..EXPERTS).filter(|expert| (expert + node) % 3 < copies);
        Holder {
            id: format!("node-{node}").into(),
            speed: 1.0,
            draining: false,
            held: experts.map(|expert| ShardId::on_track(0, 3, expert as usize)).collect(),
            adapters: Default::default(),
        }
    };
    Replicas::new((0..3).map(holder).collect())
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Refuses,
    /// The node acknowledges nothing, and its replies arrive after so many ticks.
    Silent(u32),
}

/// Runs a layer to its end, while node 0 has a fault. Cancelled calls are answered all the same.
fn run(rows: LayerRows, replicas: &Replicas, fault: Option<Fault>) -> Result<Sums, Failure> {
    let mut layer = OpenLayer::new(rows, Sums::default(), 0, WAIT);
    let mut failover = Failover::new(false);
    let mut under_way: Vec<(u32, CallId, Call)> = Vec::new();
    for tick in 0.. {
        let now = tick * PROBE_PAUSE;
        let is_silent = |node| node == 0 && matches!(fault, Some(Fault::Silent(_)));
        let heard = |node| if is_silent(node) { 0 } else { tick.into() };
        let surroundings = Surroundings { replicas, heard: &heard, loading_advanced_at: None, now };
        for command in layer.poll(&mut failover, &surroundings, tick > 0)? {
            let Command::Send { call, node, frame, .. } = command else { continue };
            match fault.filter(|_| node == 0) {
                Some(Fault::Refuses) => layer.handle_failure(call, "node-0", &anyhow!("no"), now),
                Some(Fault::Silent(ticks)) => under_way.push((tick + ticks, call, frame)),
                None => under_way.push((tick + 1, call, frame)),
            }
        }
        for (_, call, frame) in under_way.extract_if(.., |(due, ..)| *due <= tick) {
            let answer = Answer::parse(reply(&frame), frame.rows.len(), WIDTH).unwrap();
            layer.handle_answer(call, &answer, &mut failover, now);
        }
        if layer.is_done() && under_way.is_empty() {
            break;
        }
    }
    Ok(layer.sums)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_pair_counts_once_whatever_one_node_does(
        // A row may have no pairs here, since another executor may have taken them.
        mut choices in prop::collection::vec(0..1_u8 << EXPERTS, 1..20),
        fault in prop::option::of(prop_oneof![
            Just(Fault::Refuses),
            (0..30_u32).prop_map(Fault::Silent),
        ]),
    ) {
        choices[0] |= 1;
        let sums = run(layer_rows(&choices), &replicas(2), fault);
        prop_assert_eq!(sums, Ok(expected(&layer_rows(&choices))));
    }
}

#[test]
fn a_shard_without_a_working_copy_is_named_with_the_last_failure() {
    let failure = run(layer_rows(&[0b11]), &replicas(1), Some(Fault::Refuses)).unwrap_err();
    let shard = ShardId::on_track(0, 3, 0);
    let cause =
        format!("no live copy of {shard} for 3s, and no progress in loading one (node-0: no)");
    assert_eq!(failure, Failure::Unavailable(cause));
}

#[test]
fn a_row_whose_adapter_no_node_has_is_not_waited_for() {
    let rows = LayerRows { adapters: vec![Some(7)], ..layer_rows(&[1]) };
    assert_eq!(run(rows, &replicas(2), None), Err(trackyard_engine::missing_adapter()));
}

#[test]
fn a_reply_of_the_wrong_shape_is_refused() {
    let sums = |rows, width| {
        let row = |_| Some(PackedRow::new(&vec![1; width], Packing::Bits));
        Reply::Sums((0..rows).map(row).collect(), Spent::default())
    };
    let cause = |reply| Answer::parse(reply, 2, WIDTH).err().map(|error| error.to_string());
    assert_eq!(cause(sums(2, WIDTH)), None);
    assert_eq!(cause(sums(1, WIDTH)).unwrap(), "it sent 1 of 2 rows");
    assert!(cause(sums(2, 3)).unwrap().contains("no row of 2 sums"));
    assert_eq!(cause(Reply::NotHeld).unwrap(), "it no longer holds the shard");
}
