//! How an expert node's memory is divided between shards and adapters' parts of them.

use trackyard_cluster::PartSizes;

const MIB: u128 = 1 << 20;

/// The memory that an expert node divides between shards and adapters.
#[derive(Clone, Copy)]
pub struct MemoryBudget {
    pub memory_bytes: u64,
    /// Shards leave this much free even while there is no adapter.
    pub reserved_bytes: u64,
}

/// Bounds what these adapters' parts take, whichever shards make up `shard_bytes`.
pub fn part_bytes(adapters: &[PartSizes], shard_bytes: u64) -> u64 {
    let bytes = |sizes: &PartSizes| {
        let by_share = (u128::from(shard_bytes) * u128::from(sizes.bytes_per_mib)).div_ceil(MIB);
        by_share.min(sizes.total_bytes.into()) as u64
    };
    adapters.iter().map(bytes).fold(0, u64::saturating_add)
}

impl MemoryBudget {
    /// Returns the most bytes of shards that fit together with their parts of these adapters.
    pub fn shard_bytes(&self, adapters: &[PartSizes]) -> u64 {
        let (mut fitting, mut most) = (0, self.memory_bytes.saturating_sub(self.reserved_bytes));
        while fitting < most {
            let middle = fitting + (most - fitting).div_ceil(2);
            match part_bytes(adapters, middle) <= self.memory_bytes - middle {
                true => fitting = middle,
                false => most = middle - 1,
            }
        }
        fitting
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_leave_room_for_their_parts_or_for_the_reserve() {
        let budget = MemoryBudget { memory_bytes: 1000, reserved_bytes: 50 };
        let quarter = |total_bytes| PartSizes { total_bytes, bytes_per_mib: 1 << 18 };
        assert_eq!(budget.shard_bytes(&[]), 950);
        assert_eq!(budget.shard_bytes(&[quarter(30)]), 950);
        assert_eq!(budget.shard_bytes(&[quarter(100)]), 900);
        assert_eq!(budget.shard_bytes(&[quarter(9999)]), 800);
        assert_eq!(budget.shard_bytes(&[quarter(9999), quarter(100)]), 720);
    }
}
