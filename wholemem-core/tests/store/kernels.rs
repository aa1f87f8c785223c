//! What only a GPU has: the caller's own kernels, and managed memory.

use crate::support::*;
use cudarc::driver::{CudaContext, DeviceRepr, LaunchConfig, PushKernelArg};
use wholemem_core::*;

pub const ON_GPU: crate::Whole = crate::cases![
    a_users_kernel_addresses_a_mapped_table,
    managed_memory_holds_a_table
];

const KERNEL: &str = r#"
extern "C" __global__ void row_sums(wholemem::Table table, float* sums) {
  const float* row = table.row<float>(blockIdx.x);
  sums[blockIdx.x] = row[0] + row[1];
}"#;

#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Argument([u8; 64]);

// SAFETY: plain bytes, laid out as the kernel's struct.
unsafe impl DeviceRepr for Argument {}

fn a_users_kernel_addresses_a_mapped_table(device: Device) {
    let (values, ptx) = (
        ramp(2000),
        cudarc::nvrtc::compile_ptx([CUDA_HEADER, KERNEL].concat()).unwrap(),
    );
    on_ranks(device, "000", |group| {
        let context = CudaContext::new(group.gpu().unwrap()).unwrap();
        let kernel = context
            .load_module(ptx.clone())
            .unwrap()
            .load_function("row_sums")
            .unwrap();
        for (layout, partition) in [
            (Layout::Continuous, Partition::Even),
            (Layout::Chunked, Partition::RoundRobin(7)),
            (Layout::Chunked, Partition::Counts(vec![1, 0, 999])),
        ] {
            let table = TableBuilder::from_array(&[1000, 2], &values)
                .layout(layout)
                .partition(partition)
                .build(group)
                .unwrap();
            let (view, sums) = (
                table.device_view().unwrap(),
                DeviceBuffer::<f32>::zeros(group, 1000).unwrap(),
            );
            let config = LaunchConfig {
                grid_dim: (1000, 1, 1),
                block_dim: (1, 1, 1),
                shared_mem_bytes: 0,
            };
            let (stream, argument, address) = (
                context.default_stream(),
                Argument(view.argument().try_into().unwrap()),
                sums.address(),
            );
            // SAFETY: the arguments are the kernel's, and it writes one sum for each row.
            unsafe {
                stream
                    .launch_builder(&kernel)
                    .arg(&argument)
                    .arg(&address)
                    .launch(config)
            }
            .unwrap();
            assert_eq!(
                sums.to_vec().unwrap(),
                values
                    .chunks(2)
                    .map(|row| row[0] + row[1])
                    .collect::<Vec<_>>()
            );
        }
    });
}

fn managed_memory_holds_a_table(device: Device) {
    let (values, ids) = (ramp(4000), zipf(1, 1000, 500));
    for nodes in ["0", "001"] {
        on_ranks(device, nodes, |group| {
            let table = TableBuilder::from_array(&[1000, 4], &values)
                .location(Location::Managed)
                .build(group)
                .unwrap();
            for (to, read_mostly) in [(Location::Host, true), (Location::Device, false)] {
                table.migrate(to, read_mostly).unwrap();
                assert_eq!(
                    table.gather::<f32>(&ids).unwrap(),
                    rows_of(&values, &ids, 4)
                );
            }
            table.scatter(&[999], &[1f32; 4]).unwrap();
            assert_eq!(table.gather::<f32>(&[999]).unwrap(), [1.0; 4]);
            fails(
                TableBuilder::new(&[1 << 36, 64], DType::F32)
                    .location(Location::Managed)
                    .build(group),
                ErrorKind::OutOfMemory,
                &["host memory with a cache"],
            );
        });
    }
}
