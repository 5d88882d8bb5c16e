//! Tests how the schedule divides shards among fast, slow and stalled sources.

use super::*;

const STEP_MS: u64 = 10;
const STALLED: u64 = u64::MAX / 2;

fn peer(name: &str) -> Source {
    Source::Peer(name.into())
}

fn offered(by: &[&str]) -> Offers {
    Offers { peers: by.iter().map(|name| peer(name)).collect(), ..Offers::default() }
}

/// Loads `count` shards, 64 at a time, from sources that take so many milliseconds for one.
/// Returns the milliseconds that this took, and the shards that each source delivered.
fn simulate<const N: usize>(
    count: usize,
    offers: &Offers,
    times: [(Source, u64); N],
) -> (u64, [usize; N]) {
    let (mut schedule, start, mut delivered) = (Schedule::new(1), Instant::now(), [0; N]);
    let mut queue = (0..count).map(|expert| ShardId::new(0, expert));
    let mut running: Vec<(ShardId, usize, u64)> = Vec::new();
    for ms in (0..600_000).step_by(STEP_MS as usize) {
        let now = start + Duration::from_millis(ms);
        running.retain(|&(id, index, end)| {
            let (source, is_wanted) = (&times[index].0, schedule.wanted.contains_key(&id));
            let outcome = match ms >= end {
                true => Outcome::Fetched,
                false if !is_wanted && *source != Source::Checkpoint => Outcome::Overtaken,
                false => return true,
            };
            delivered[index] += usize::from(is_wanted);
            schedule.finish(id, source, outcome, now);
            false
        });
        for id in queue.by_ref().take(64 - schedule.wanted.len()) {
            schedule.want(id, offers.clone(), Vec::new(), now);
        }
        if schedule.wanted.is_empty() {
            return (ms, delivered);
        }
        while let Some((id, source)) = schedule.start(now) {
            let index = times.iter().position(|(known, _)| *known == source).unwrap();
            running.push((id, index, ms + times[index].1));
        }
    }
    panic!("the shards never arrived");
}

fn race(count: usize, peer_ms: u64, checkpoint_ms: u64) -> (u64, [usize; 2]) {
    simulate(count, &offered(&["a"]), [(peer("a"), peer_ms), (Source::Checkpoint, checkpoint_ms)])
}

#[test]
fn a_small_move_needs_only_the_peer() {
    assert_eq!(race(20, 50, 10), (1000, [20, 0]));
}

#[test]
fn two_sources_add_their_speeds() {
    for (peer_ms, checkpoint_ms) in [(100, 100), (700, 100), (100, 500), (3000, 1000)] {
        let (ms, delivered) = race(300, peer_ms, checkpoint_ms);
        let ideal = 300 * peer_ms * checkpoint_ms / (peer_ms + checkpoint_ms);
        let slack = HEAD_START.as_millis() as u64 + peer_ms.max(checkpoint_ms);
        assert!(ms <= ideal + slack, "{ms} ms for {delivered:?}, against {ideal} ms");
    }
}

#[test]
fn a_far_slower_source_is_tried_once() {
    let (ms, delivered) = race(1000, 10, 1000);
    assert_eq!((ms, delivered), (9990, [999, 1]));
}

#[test]
fn a_stalled_source_holds_up_no_other() {
    let (ms, delivered) = race(100, STALLED, 100);
    assert!(ms <= 12_000 && delivered == [0, 100], "{ms}");
    let (ms, delivered) = race(100, 100, STALLED);
    assert!(ms <= 10_000 && delivered == [100, 0], "{ms}");
    let times = [(peer("a"), STALLED), (peer("b"), 100), (Source::Checkpoint, STALLED)];
    let (ms, delivered) = simulate(100, &offered(&["a", "b"]), times);
    assert!(ms <= 11_000 && delivered == [0, 100, 0], "{ms}");
}

#[test]
fn the_faster_of_two_peers_is_preferred() {
    let times = [(peer("a"), 500), (peer("b"), 20), (Source::Checkpoint, STALLED)];
    assert_eq!(simulate(100, &offered(&["a", "b"]), times).1, [1, 99, 0]);
}

#[test]
fn a_shard_without_a_live_holder_is_read_at_once_and_before_others() {
    let (mut schedule, now) = (Schedule::new(1), Instant::now());
    let [copied, lost] = [0, 1].map(|expert| ShardId::new(0, expert));
    schedule.want(copied, offered(&["a"]), Vec::new(), now);
    let doubtful = Offers { doubtful_peers: vec![peer("dead")], ..Offers::default() };
    schedule.want(lost, doubtful, Vec::new(), now);
    assert_eq!(schedule.start(now), Some((lost, Source::Checkpoint)));

    schedule.finish(lost, &Source::Checkpoint, Outcome::Failed, now);
    assert!(!schedule.is_hopeless(lost));
    assert_eq!(schedule.start(now), Some((lost, peer("dead"))));
    schedule.finish(lost, &peer("dead"), Outcome::Failed, now);
    assert!(schedule.is_hopeless(lost));
}

#[test]
fn a_seed_sends_several_shards_at_once_and_goes_before_the_hub() {
    let seed = Source::Seed("s".into());
    let offers = Offers { seeds: vec![seed.clone()], ..Offers::default() };
    assert_eq!(simulate(40, &offers, [(seed, 100), (Source::Checkpoint, 10)]), (1000, [40, 0]));
}
