//! Tables of each rank's own rows, and the arithmetic of partitions.

use crate::support::*;
use wholemem_core::*;

pub const ON_EACH_RANK: crate::OnEachRank = crate::cases![
    local_arrays_follow_each_other_in_rank_order,
    local_arrays_must_have_rows_of_one_kind,
    every_id_has_one_place,
];

fn local_arrays_follow_each_other_in_rank_order(group: &Group) {
    // Rank 1 has no rows, and does not know their width.
    let count = |rank: usize| if rank == 1 { 0 } else { rank as u64 + 2 };
    let counts: Vec<u64> = (0..group.size()).map(count).collect();
    let all = ramp(3 * counts.iter().sum::<u64>() as usize);
    let before: u64 = counts[..group.rank()].iter().sum();
    let own = &all[3 * before as usize..][..3 * count(group.rank()) as usize];
    let shape = match own.len() {
        0 => vec![0],
        _ => vec![count(group.rank()), 3],
    };
    for table in tables(group, || TableBuilder::from_local(&shape, own)) {
        assert_eq!(table.partition(), &Partition::Counts(counts.clone()));
        assert_eq!(read_all::<f32>(&table), all);
    }
    for partition in [Partition::Even, Partition::RoundRobin(1)] {
        let builder = TableBuilder::from_local(&shape, own).dtype(DType::I32);
        let table = builder.partition(partition.clone()).build(group).unwrap();
        assert_eq!(table.partition(), &partition);
        assert_eq!(read_all::<f32>(&table), all);
    }
}

fn local_arrays_must_have_rows_of_one_kind(group: &Group) {
    let is_last = group.rank() == group.size() - 1;
    let rows = if is_last { 2 } else { 1 };
    let too_short = TableBuilder::from_local(&[rows, 2], &[0f32; 2]).build(group);
    fails(too_short, ErrorKind::InvalidInput, &["do not fill"]);
    if group.size() > 1 {
        let shape = if is_last { [1, 2] } else { [2, 1] };
        let built = TableBuilder::from_local(&shape, &[0f32; 2]).build(group);
        fails(built, ErrorKind::Mismatch, &["shape [1]", "shape [2]"]);
    }
    group.barrier().unwrap();
}

fn every_id_has_one_place(group: &Group) {
    for partition in [Partition::Even, Partition::RoundRobin(3)] {
        let builder = TableBuilder::new(&[20], DType::F32).partition(partition);
        let table = builder.build(group).unwrap();
        let own: Vec<u64> = table.local_ids().flatten().collect();
        for id in 0..20 {
            let place = table.place(id).unwrap();
            let is_own = place.rank == group.rank();
            let row = own.iter().position(|&other| other == id);
            assert_eq!(row, is_own.then_some(place.row as usize));
            let rows_below = own.partition_point(|&other| other < id);
            assert_eq!(table.local_rows_in(id..u64::MAX), rows_below..own.len());
        }
        fails(table.place(20), ErrorKind::OutOfRange, &["id 20"]);
        assert_eq!(table.shard_rows()[group.rank()], own.len() as u64);
        assert_eq!(table.shard_rows().iter().sum::<u64>(), 20);
    }
}
