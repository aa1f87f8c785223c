//! Passes file descriptors between the ranks of a node, through its first rank.
//!
//! The sockets are abstract, so nothing outlives a crash. A process joins only by showing a secret
//! that travelled over the group's transport, and the listener closes once the node is complete.

use crate::{Context, Deadline, ErrorKind, Result, ensure, error};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Silent connections that may wait at once, beyond the node's own.
const MAX_STRANGERS: usize = 64;

/// Where a node's first rank listens, and the secret that it asks for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Token {
    name: u128,
    secret: u128,
}

impl Token {
    fn address(&self) -> Result<SocketAddrUnix> {
        os(SocketAddrUnix::new_abstract_name(
            format!("wholemem-{:032x}", self.name).as_bytes(),
        ))
    }
}

/// A socket that listens until the node has assembled.
pub(crate) struct Listener {
    listening: OwnedFd,
    pub token: Token,
}

fn os<T>(outcome: rustix::io::Result<T>) -> Result<T> {
    outcome.context(ErrorKind::Io, "passing memory handles inside the node")
}

/// `None` where the call would have blocked.
fn attempt<T>(outcome: rustix::io::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        Err(Errno::PIPE | Errno::CONNRESET) => {
            Err(error!(PeerLost, "a rank of this node has gone"))
        }
        other => os(other).map(Some),
    }
}

fn socket() -> Result<OwnedFd> {
    os(net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        FLAGS,
        None,
    ))
}

fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    os(rustix::rand::getrandom(
        &mut bytes,
        rustix::rand::GetRandomFlags::empty(),
    ))?;
    Ok(u128::from_le_bytes(bytes))
}

impl Listener {
    pub fn open() -> Result<Self> {
        let token = Token {
            name: random()?,
            secret: random()?,
        };
        let listening = socket()?;
        os(net::bind(&listening, &token.address()?))?;
        os(net::listen(&listening, 1024))?;
        Ok(Self { listening, token })
    }

    /// Lets in the other ranks of a node of `size`, and turns everyone else away.
    pub fn admit(self, size: usize, deadline: &Deadline) -> Result<Handles> {
        let mut members: Vec<Option<OwnedFd>> = (1..size).map(|_| None).collect();
        let mut silent = VecDeque::new();
        deadline.until(|| {
            silent.extend(attempt(net::accept_with(&self.listening, FLAGS))?);
            for socket in std::mem::take(&mut silent) {
                let mut hello = [0; 20];
                match net::recv(&socket, &mut hello, RecvFlags::empty()) {
                    Err(Errno::AGAIN) => silent.push_back(socket),
                    Ok((20, _)) if hello[..16] == self.token.secret.to_le_bytes() => {
                        let position =
                            u32::from_le_bytes([hello[16], hello[17], hello[18], hello[19]])
                                as usize;
                        if let Some(seat) = members.get_mut(position.wrapping_sub(1)) {
                            *seat = Some(socket);
                        }
                    }
                    _ => {}
                }
            }
            if silent.len() > size + MAX_STRANGERS {
                silent.pop_front();
            }
            Ok(members.iter().all(Option::is_some))
        })?;
        Ok(Handles {
            sockets: members.into_iter().flatten().collect(),
            position: 0,
            size,
        })
    }
}

/// One rank's connections: to every other rank of the node for the first, and to the first for the rest.
pub(crate) struct Handles {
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
        let (socket, address) = (socket()?, token.address()?);
        deadline.wait(|| attempt(net::connect(&socket, &address)))?;
        let hello = [
            &token.secret.to_le_bytes()[..],
            &(position as u32).to_le_bytes(),
        ]
        .concat();
        deadline.wait(|| attempt(net::send(&socket, &hello, SendFlags::NOSIGNAL)))?;
        Ok(Self {
            sockets: vec![socket],
            position,
            size,
        })
    }

    /// Gives every rank of the node the descriptor of every rank that has one, by position.
    pub fn share(
        &self,
        mine: Option<BorrowedFd>,
        deadline: &Deadline,
    ) -> Result<Vec<Option<OwnedFd>>> {
        if self.position != 0 {
            send(&self.sockets[0], mine, deadline)?;
            return (0..self.size)
                .map(|_| receive(&self.sockets[0], deadline))
                .collect();
        }
        let mut all = vec![
            mine.map(|fd| os(rustix::io::fcntl_dupfd_cloexec(fd, 0)))
                .transpose()?,
        ];
        for socket in &self.sockets {
            all.push(receive(socket, deadline)?);
        }
        for socket in &self.sockets {
            all.iter()
                .try_for_each(|fd| send(socket, fd.as_ref().map(AsFd::as_fd), deadline))?;
        }
        Ok(all)
    }
}

fn send(socket: &OwnedFd, descriptor: Option<BorrowedFd>, deadline: &Deadline) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let flag = [descriptor.is_some() as u8];
    deadline.wait(|| {
        attempt(net::sendmsg(
            socket,
            &[IoSlice::new(&flag)],
            &mut control,
            SendFlags::NOSIGNAL,
        ))
    })?;
    Ok(())
}

fn receive(socket: &OwnedFd, deadline: &Deadline) -> Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut flag = [0];
    let received = deadline.wait(|| {
        attempt(net::recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut flag)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        ))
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
    ensure!(
        descriptor.is_some() == (flag[0] == 1),
        Io,
        "too many open files to receive a memory handle"
    );
    Ok(descriptor)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn a_process_without_the_secret_gets_no_handle_and_stalls_nobody() {
        let deadline = Deadline::after(Duration::from_secs(20));
        let listener = Listener::open().unwrap();
        let token = listener.token;
        let silent = socket().unwrap();
        net::connect(&silent, &token.address().unwrap()).unwrap();
        let outsider = Handles::connect(Token { secret: 7, ..token }, 1, 2, &deadline).unwrap();
        let member = Handles::connect(token, 1, 2, &deadline).unwrap();
        let first = listener.admit(2, &deadline).unwrap();
        let memory = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| first.share(Some(memory.as_fd()), &deadline).unwrap());
            assert!(member.share(None, &deadline).unwrap()[0].is_some());
        });
        assert_eq!(
            outsider.share(None, &deadline).unwrap_err().kind(),
            ErrorKind::PeerLost
        );
        assert_eq!(
            receive(&silent, &deadline).unwrap_err().kind(),
            ErrorKind::PeerLost
        );
        assert!(
            Handles::connect(token, 1, 2, &deadline).is_err(),
            "the listener must be closed"
        );
    }
}
