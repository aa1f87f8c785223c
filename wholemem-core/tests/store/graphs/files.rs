//! Graphs from edge files and from checkpoints.

use super::{Plain, graphs, sampled, skewed_edges};
use crate::cases;
use crate::support::*;
use std::io::Write;
use std::path::Path;
use wholemem_core::ErrorKind::{InvalidInput, OutOfRange};
use wholemem_core::*;

pub const WHOLE: crate::Whole = cases![
    edge_lists_are_read_as_people_save_them,
    bad_edge_files_are_named,
    a_checkpoint_loads_on_any_ranks,
    a_released_checkpoint_gives_the_same_sample,
];

fn write(path: &Path, text: &str) {
    let mut file = std::fs::File::create(path).unwrap();
    if path.extension().is_some_and(|extension| extension == "gz") {
        let mut encoder = flate2::write::GzEncoder::new(file, flate2::Compression::fast());
        encoder.write_all(text.as_bytes()).unwrap();
        encoder.finish().unwrap();
    } else {
        file.write_all(text.as_bytes()).unwrap();
    }
}

fn all_of(graph: &Graph) -> Plain {
    sampled(graph, &[0, 1, 2, 3], &Sampling::new(&[-1]))
}

fn edge_lists_are_read_as_people_save_them(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let lists = [
        ("edge.csv.gz", "0,1\n3,1\n2,0\n"),
        ("named.csv", "\u{feff}id_1,id_2\r\n0,1\r\n3,1\r\n2,0"),
        ("index.csv", ",src,dst\n0,0,1\n1,3,1\n2,2,0\n,,\n"),
        (
            "snap.txt.gz",
            "# Directed graph; \"a, b\n# FromNodeId\tToNodeId\n0\t1\n3\t1\n2\t0\n",
        ),
        ("blanks.txt", "#nodes: 4\n  0   1 \n\n3 1\r\n2 0\n \n"),
        ("mixed.csv", "0\t1\n# more\n3 1\n2;0;\n"),
        (
            "konect.edges",
            "% sym unweighted\n0 1 # the first\n3 1\n2 0\n",
        ),
        (
            "savetxt.txt",
            "0.0e+00 1.0e+00\n3.0e+00 1.0e+00\n2.0e+00 0.0e+00\n",
        ),
    ];
    for (name, text) in lists {
        write(&folder.path().join(name), text);
    }
    let weighted = folder.path().join("weighted.csv");
    write(
        &weighted,
        "t,dst,w,src,note\n9,1,0.5,0,\n4,1,2,3,new\n1,0,0,2,\n",
    );

    for topology in ["0", "0011"] {
        on_ranks(device, topology, |group| {
            let build = |edges| GraphBuilder::from_edges(edges).build(group).unwrap();
            let both_ways = Edges::new(&[0, 3, 2, 1, 1, 0], &[1, 1, 0, 0, 3, 2]);
            let expected = all_of(&build(both_ways));
            for (name, _) in lists {
                let edges = Edges::from_files(Files::new([folder.path().join(name)]));
                assert!(all_of(&build(edges.undirected(true))) == expected, "{name}");
            }
            let files = Files::new([&weighted]).select(["src", "dst"]);
            let graph = build(Edges::from_columns(files, Some("w"), Some("t")));
            assert_eq!(all_of(&graph).edges[0].ids, [1, 0]);
        });
    }
}

fn bad_edge_files_are_named(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let lists = [
        ("wide.csv", "4,1,7\n", InvalidInput, "3 columns"),
        (
            "reversed.csv",
            "dst,src\n4,1\n",
            InvalidInput,
            "is the target",
        ),
        ("raw.bin", "\0\0\0\0\0\0\0\0", InvalidInput, "raw_dtype"),
        ("lookup.csv", "4,1\n#N/A,2\n", InvalidInput, "line 2"),
        ("formula.csv", "4,1\n#REF!,2\n", InvalidInput, "line 2"),
        ("short.txt", "4 1\n2\n", InvalidInput, "line 2"),
        ("fraction.txt", "4 1\n2 3\n2 1.5\n", InvalidInput, "1.5"),
        (
            "negative.txt",
            "4 1\n2 3\n2 -1\n",
            OutOfRange,
            "row 2: the target -1",
        ),
    ];
    for (name, text, ..) in lists {
        write(&folder.path().join(name), text);
    }
    on_ranks(device, "01", |group| {
        for (name, _, kind, words) in lists {
            let edges = Edges::from_files(Files::new([folder.path().join(name)]));
            fails(
                GraphBuilder::from_edges(edges).build(group),
                kind,
                &[name, words],
            );
        }
    });
}

/// A typed graph with weights and node times.
fn stored_graph(group: &Group) -> Graph {
    let [sources, targets] = skewed_edges(8, 9, 60);
    let times: Vec<i64> = (0..9).map(|node| node * 5 % 7).collect();
    let rates = Edges::new(&sources, &targets).weights(&targets);
    let rated_by = Edges::new(&targets, &sources);
    let edges = [
        (["user", "rates", "item"], rates),
        (["item", "rated by", "user"], rated_by),
    ];
    let builder = GraphBuilder::typed(edges).node_times_of("user", &times);
    builder.num_nodes_of("item", 9).build(group).unwrap()
}

fn sample_of_stored(graph: &Graph) -> Plain {
    let sampling = Sampling::new(&[2, 2]).seed(4).temporal(Temporal::Uniform);
    sampled(graph, Seeds::default().of_type("user", &[1, 4]), &sampling)
}

fn a_checkpoint_loads_on_any_ranks(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let expected = on_ranks(device, "012", |group| {
        let graph = stored_graph(group);
        graph.save(&folder).unwrap();
        sample_of_stored(&graph)
    });
    for topology in ["0", "0011"] {
        on_ranks(device, topology, |group| {
            for graph in graphs(group, || GraphBuilder::from_checkpoint(folder.path())) {
                assert!(sample_of_stored(&graph) == expected[0]);
            }
        });
    }
    on_ranks(device, "01", |group| {
        let table = TableBuilder::new(&[3], DType::I64).build(group).unwrap();
        table.save(&folder).unwrap();
        let load = GraphBuilder::from_checkpoint(folder.path());
        fails(load.build(group), InvalidInput, &["holds no graph"]);
    });
}

/// Two ranks saved the fixture from `stored_graph`, whose sample then had these edges.
fn a_released_checkpoint_gives_the_same_sample(device: Device) {
    on_ranks(device, "001", |group| {
        let graph = GraphBuilder::from_checkpoint("tests/graph-v1")
            .build(group)
            .unwrap();
        let sample = sample_of_stored(&graph);
        assert!(sample == sample_of_stored(&stored_graph(group)));
        assert_eq!(sample.edges[0].ids, [36, 30, 22, 21]);
        assert_eq!(sample.edges[1].ids, [44, 45, 23, 9]);
    });
}
