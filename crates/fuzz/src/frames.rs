//! Fuzzes the frames of a stream from a peer. An input's first byte says which kind of stream it
//! is.

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use trackyard_generation::{Event, Failure, ScoredToken, Spellings};
use trackyard_wire::dispatch::{Call, PackedRow, Packing, Reply, Row, Spent};
use trackyard_wire::generation::{Order, Report};
use trackyard_wire::group::{Message, Step, StepSequence, Wipe};
use trackyard_wire::transfer::Piece;
use trackyard_wire::{pages, parse_frames};

use crate::Target;
use crate::envelope::generation;

const WIDTH: usize = 3;

pub(crate) struct Frames;

fn framed(messages: &[impl Serialize]) -> Result<Vec<u8>> {
    let mut stream = Vec::new();
    for message in messages {
        let frame = postcard::to_stdvec(message)?;
        stream.extend((frame.len() as u32).to_le_bytes().iter().chain(&frame));
    }
    Ok(stream)
}

/// Parses a stream. Whatever is accepted must survive being sent on.
fn read<T: Serialize + DeserializeOwned>(stream: &[u8]) -> Result<Vec<T>> {
    let messages = parse_frames(stream)?;
    let again = framed(&messages)?;
    assert!(again.len() <= stream.len());
    assert_eq!(framed(&parse_frames::<T>(&again).expect("its own frames"))?, again);
    Ok(messages)
}

fn add_up(reply: &Reply) -> Result<()> {
    let (Reply::Sums(rows, _), mut sums) = (reply, [i64::MAX; WIDTH]) else { return Ok(()) };
    let mut add = |row: &PackedRow| row.check(WIDTH).map(|()| row.add_to(&mut sums));
    Ok(rows.iter().flatten().try_for_each(&mut add)?)
}

impl Target for Frames {
    fn seeds(&self) -> Result<Vec<Vec<u8>>> {
        let row = Row { step_exponent: -9, adapter: Some(7), experts: vec![(300, 0.5), (2, 0.5)] };
        let sums = [1, 1 << 9, 1 << 40].map(|it| Some(PackedRow::new(&[it; WIDTH], Packing::Bits)));
        let token = ScoredToken { id: 500, logprob: -1.0, top: vec![(4, -0.5)] };
        let failure = Failure::Invalid("näh".into());
        let (tables, state, adapter) = (Vec::new(), None, Some(1));
        let sequence =
            StepSequence { first_position: 16, rows: 2, scored: 1, adapter, tables, state };
        let streams = [
            framed(&[Call {
                track: 1,
                layer: 3,
                rows: vec![row],
                activations: vec![7; 36].into(),
            }]),
            framed(&[Reply::Sums(sums.into(), Spent::default()), Reply::NotHeld]),
            framed(&[
                Order::Generate(generation().into()),
                Order::Spell(Spellings(vec![(b"ab".into(), false)])),
                Order::Sealed(vec![1; 40].into()),
            ]),
            framed(&[Event::Token(token), Event::Failed(failure)].map(Report::Event)),
            framed(&[
                Message::Roster(vec!["track-1".into()]),
                Message::Step(Step { sequences: vec![sequence], ..Step::default() }),
                Message::Wipe(Wipe { pages: vec![3, 400], ..Wipe::default() }),
            ]),
            framed(&[Piece::Bytes(vec![9; 20].into()), Piece::End]),
            framed(&[
                pages::Message::Ask(vec![(1, generation().cache_scope)]),
                pages::Message::Held(vec![true, false]),
                pages::Message::Page { digest: [3; 32], length: 20 },
                pages::Message::Bytes(vec![9; 20].into()),
            ]),
        ];
        streams
            .into_iter()
            .zip(0..)
            .map(|(stream, kind)| Ok([vec![kind], stream?].concat()))
            .collect()
    }

    fn feed(&self, input: &[u8]) -> Result<()> {
        match input.split_first().context("no kind")? {
            (0, stream) => read::<Call>(stream).map(drop),
            (1, stream) => read(stream)?.iter().try_for_each(add_up),
            (2, stream) => read::<Order>(stream).map(drop),
            (3, stream) => read::<Report>(stream).map(drop),
            (4, stream) => read::<Message>(stream).map(drop),
            (5, stream) => read::<Piece>(stream).map(drop),
            (6, stream) => read::<pages::Message>(stream).map(drop),
            _ => bail!("no such kind"),
        }
    }
}
