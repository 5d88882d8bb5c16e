//! What the first machine keeps across restarts: its CA, the token's secret, and who has joined.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use trackyard_wire::KeyId;
use trackyard_wire::joining::{Authority, Enrolment, Secret};

use super::files;

const FILE: &str = "cluster.json";
const LOCK_FILE: &str = "cluster.lock";
const MAX_MACHINES: usize = 4096;
const MAX_NAME_CHARACTERS: usize = 64;
/// The start of a key's id that is shown, and that names a machine as well as all of it.
const SHORT_ID: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub struct Machine {
    pub name: String,
    /// The address from which it joined.
    pub address: IpAddr,
    pub is_removed: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Roster {
    pub(super) authority: Authority,
    #[serde(with = "hex")]
    pub(super) secret: Secret,
    machines: BTreeMap<KeyId, Machine>,
}

/// Keeps other processes from changing the roster until the file is dropped.
fn lock(folder: &Path) -> Result<File> {
    let locked = File::create(folder.join(LOCK_FILE)).and_then(|it| it.lock().map(|()| it));
    locked.with_context(|| format!("cannot write to {}", folder.display()))
}

impl Roster {
    pub(super) fn read_or_create(folder: &Path) -> Result<Self> {
        files::make_folder(folder)?;
        let _lock = lock(folder)?;
        if let Some(roster) = files::read(&folder.join(FILE))? {
            return Ok(roster);
        }
        let (authority, secret) = (Authority::generate()?, rand::random());
        let roster = Self { authority, secret, machines: BTreeMap::new() };
        files::write(&folder.join(FILE), &roster).map(|()| roster)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        files::read(&folder.join(FILE))?.with_context(|| {
            format!(
                "{} has no cluster; run this on the machine of `serve --invite`, as its user and \
                 with its --state-dir",
                folder.display()
            )
        })
    }

    /// Changes the roster on disk. A running coordinator follows within a second.
    pub fn change<T>(folder: &Path, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        Self::read(folder)?;
        let _lock = lock(folder)?;
        let mut roster = Self::read(folder)?;
        let result = change(&mut roster)?;
        files::write(&folder.join(FILE), &roster).map(|()| result)
    }

    /// Returns all machines that have joined, each with a short id.
    pub fn machines(&self) -> impl Iterator<Item = (&str, &Machine)> {
        self.machines.iter().map(|(id, machine)| (id.get(..SHORT_ID).unwrap_or(id), machine))
    }

    pub(super) fn removed(&self) -> BTreeSet<KeyId> {
        self.machines.iter().filter(|(_, it)| it.is_removed).map(|(id, _)| id.clone()).collect()
    }

    pub fn replace_token(&mut self) {
        self.secret = rand::random();
    }

    /// Removes the machine with that name or id. It knows the token, so that is replaced too.
    pub fn remove(&mut self, named: &str) -> Result<Machine> {
        let is_named = |id: &str, machine: &Machine| {
            !machine.is_removed && (machine.name == named || id.get(..SHORT_ID) == Some(named))
        };
        let mut found = self.machines.iter_mut().filter(|(id, machine)| is_named(id, machine));
        let machine = match (found.next(), found.next()) {
            (Some((_, machine)), None) => machine,
            (None, _) => bail!("no machine is named {named}; `trackyard machines` lists them"),
            _ => bail!("several machines are named {named}; give an id from `trackyard machines`"),
        };
        machine.is_removed = true;
        let machine = machine.clone();
        self.replace_token();
        Ok(machine)
    }

    pub(super) fn is_secret(&self, secret: &Secret) -> bool {
        self.secret.ct_eq(secret).into()
    }

    /// Records a machine, and returns its name and certificates.
    pub(super) fn enrol(
        &mut self,
        enrolment: &Enrolment,
        address: IpAddr,
    ) -> Result<(String, [String; 2])> {
        ensure!(self.is_secret(&enrolment.secret), "the token has just been replaced");
        ensure!(self.machines.len() < MAX_MACHINES, "{MAX_MACHINES} machines have joined already");
        let name = enrolment.name.chars().filter(|it| !it.is_control()).take(MAX_NAME_CHARACTERS);
        let machine = Machine { name: name.collect(), address, is_removed: false };
        // A key that has been removed stays so.
        let name = self.machines.entry(enrolment.key.id()).or_insert(machine).name.clone();
        Ok((name, self.authority.certify_expert(&enrolment.key)?))
    }
}
