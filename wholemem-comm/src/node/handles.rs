//! Passes file descriptors between the ranks of a node, through its first rank.
//!
//! The sockets are abstract, so nothing outlives a crash. A process joins only by showing a secret
//! that travelled over the group's transport, and the listener closes once the node is complete.

use crate::{Context, Deadline, ErrorKind, Result, ensure, error};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 1024;
/// How many connections may wait without a hello at once, beyond those of the node's ranks.
const MAX_EXTRA_PENDING: usize = 64;
/// A rank's first message holds the secret and its position in the node.
const HELLO_BYTES: usize = size_of::<u128>() + size_of::<u32>();

/// Where a node's first rank listens, and the secret that it asks for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Token {
    name: u128,
    secret: u128,
}

impl Token {
    fn address(&self) -> Result<SocketAddrUnix> {
        let name = format!("wholemem-{:032x}", self.name);
        check(SocketAddrUnix::new_abstract_name(name.as_bytes()))
    }

    fn hello(&self, position: usize) -> Vec<u8> {
        let mut hello = self.secret.to_le_bytes().to_vec();
        hello.extend((position as u32).to_le_bytes());
        hello
    }

    /// The position in a hello, if it is complete and has the secret.
    fn position_in(&self, hello: &[u8]) -> Option<usize> {
        let position = hello.strip_prefix(&self.secret.to_le_bytes())?;
        Some(u32::from_le_bytes(position.try_into().ok()?) as usize)
    }
}

/// A socket that listens until every rank of the node has connected.
pub(crate) struct Listener {
    socket: OwnedFd,
    pub token: Token,
}

impl Listener {
    pub fn open() -> Result<Self> {
        let token = Token {
            name: random_u128()?,
            secret: random_u128()?,
        };
        let socket = new_socket()?;
        check(net::bind(&socket, &token.address()?))?;
        check(net::listen(&socket, BACKLOG))?;
        Ok(Self { socket, token })
    }

    /// Accepts the other ranks of a node of `size`, and closes every other connection.
    pub fn admit(self, size: usize, deadline: &Deadline) -> Result<Handles> {
        // The sockets of the positions from 1 on.
        let mut members: Vec<Option<OwnedFd>> = (1..size).map(|_| None).collect();
        // Connections that have sent no hello yet.
        let mut pending = VecDeque::new();
        deadline.until(|| {
            if let Some(socket) = check_nonblocking(net::accept_with(&self.socket, FLAGS))? {
                pending.push_back(socket);
            }
            self.read_hellos(&mut pending, &mut members);
            if pending.len() > size + MAX_EXTRA_PENDING {
                pending.pop_front();
            }
            Ok(members.iter().all(Option::is_some))
        })?;
        Ok(Handles {
            sockets: members.into_iter().flatten().collect(),
            position: 0,
            size,
        })
    }

    /// Moves each pending connection with a valid hello to `members`, and closes each with another.
    fn read_hellos(&self, pending: &mut VecDeque<OwnedFd>, members: &mut [Option<OwnedFd>]) {
        for socket in std::mem::take(pending) {
            let mut hello = [0; HELLO_BYTES];
            match net::recv(&socket, &mut hello, RecvFlags::empty()) {
                Ok((len, _)) => {
                    if let Some(position) = self.token.position_in(&hello[..len])
                        && (1..=members.len()).contains(&position)
                    {
                        members[position - 1] = Some(socket);
                    }
                }
                Err(Errno::AGAIN) => pending.push_back(socket),
                Err(_) => {}
            }
        }
    }
}

/// One rank's connections inside its node.
pub(crate) struct Handles {
    /// The first rank has a socket to each other rank. The others have one, to the first.
    sockets: Vec<OwnedFd>,
    position: usize,
    size: usize,
}

impl Handles {
    pub fn connect(
        token: Token,
        position: usize,
        size: usize,
        deadline: &Deadline,
    ) -> Result<Self> {
        let socket = new_socket()?;
        let address = token.address()?;
        deadline.wait(|| check_nonblocking(net::connect(&socket, &address)))?;
        let hello = token.hello(position);
        deadline.wait(|| check_nonblocking(net::send(&socket, &hello, SendFlags::NOSIGNAL)))?;
        Ok(Self {
            sockets: vec![socket],
            position,
            size,
        })
    }

    /// Gives every rank of the node the descriptor of every rank that has one, by position.
    pub fn share(
        &self,
        own: Option<BorrowedFd>,
        deadline: &Deadline,
    ) -> Result<Vec<Option<OwnedFd>>> {
        let mut descriptors = Vec::with_capacity(self.size);
        if self.position != 0 {
            let first_rank = &self.sockets[0];
            send(first_rank, own, deadline)?;
            for _ in 0..self.size {
                descriptors.push(receive(first_rank, deadline)?);
            }
            return Ok(descriptors);
        }

        descriptors.push(match own {
            Some(own) => Some(check(rustix::io::fcntl_dupfd_cloexec(own, 0))?),
            None => None,
        });
        for socket in &self.sockets {
            descriptors.push(receive(socket, deadline)?);
        }
        for socket in &self.sockets {
            for descriptor in &descriptors {
                send(socket, descriptor.as_ref().map(AsFd::as_fd), deadline)?;
            }
        }
        Ok(descriptors)
    }
}

/// Sends one byte that says whether a descriptor comes with it.
fn send(socket: &OwnedFd, descriptor: Option<BorrowedFd>, deadline: &Deadline) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let has_descriptor = [descriptor.is_some() as u8];
    let data = [IoSlice::new(&has_descriptor)];
    deadline.wait(|| {
        let sent = net::sendmsg(socket, &data, &mut control, SendFlags::NOSIGNAL);
        check_nonblocking(sent)
    })?;
    Ok(())
}

fn receive(socket: &OwnedFd, deadline: &Deadline) -> Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut has_descriptor = [0];
    let mut data = [IoSliceMut::new(&mut has_descriptor)];
    let received = deadline.wait(|| {
        let received = net::recvmsg(socket, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC);
        check_nonblocking(received)
    })?;
    ensure!(
        received.bytes == 1,
        PeerLost,
        "a rank of this node has gone"
    );
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    // The kernel drops a descriptor that would pass the process's limit.
    ensure!(
        descriptor.is_some() == (has_descriptor[0] == 1),
        Io,
        "too many open files to receive a memory handle"
    );
    Ok(descriptor)
}

fn new_socket() -> Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
    check(socket)
}

fn random_u128() -> Result<u128> {
    let mut bytes = [0; 16];
    check(getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(u128::from_le_bytes(bytes))
}

fn check<T>(result: rustix::io::Result<T>) -> Result<T> {
    result.context(ErrorKind::Io, "passing memory handles inside the node")
}

/// As [`check`], but returns `None` if the call would have blocked.
fn check_nonblocking<T>(result: rustix::io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        Err(Errno::PIPE | Errno::CONNRESET) => {
            Err(error!(PeerLost, "a rank of this node has gone"))
        }
        other => Ok(Some(check(other)?)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::fs::{MemfdFlags, memfd_create};
    use std::time::Duration;

    #[test]
    fn a_process_without_the_secret_gets_no_handle_and_stalls_nobody() {
        let deadline = Deadline::after(Duration::from_secs(20));
        let listener = Listener::open().unwrap();
        let token = listener.token;

        let silent = new_socket().unwrap();
        net::connect(&silent, &token.address().unwrap()).unwrap();
        let wrong_token = Token { secret: 7, ..token };
        let outsider = Handles::connect(wrong_token, 1, 2, &deadline).unwrap();
        let member = Handles::connect(token, 1, 2, &deadline).unwrap();
        let first = listener.admit(2, &deadline).unwrap();

        let memory = memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| first.share(Some(memory.as_fd()), &deadline).unwrap());
            assert!(member.share(None, &deadline).unwrap()[0].is_some());
        });

        let error = outsider.share(None, &deadline).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        let error = receive(&silent, &deadline).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        let latecomer = Handles::connect(token, 1, 2, &deadline);
        assert!(latecomer.is_err(), "the listener must be closed");
    }
}
