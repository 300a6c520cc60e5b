package inspect

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// These mirror struct inet_diag_req_v2 and struct inet_diag_msg of linux/inet_diag.h.
type (
	diagRequest struct {
		Header                       unix.NlMsghdr
		Family, Protocol, Extensions uint8
		_                            uint8
		States                       uint32
		_                            diagID
	}
	diagMessage struct {
		Family, State            uint8
		_                        [2]uint8
		ID                       diagID
		_                        uint32
		ReceiveQueue, WriteQueue uint32
		_                        uint32
		Inode                    uint32
	}
	diagID struct {
		LocalPort, RemotePort [2]byte // big-endian
		Local, Remote         [16]byte
		_                     [3]uint32
	}
	// tcpInfo is the start of struct tcp_info.
	tcpInfo struct {
		_                         [15]uint64
		BytesAcked, BytesReceived uint64
	}
)

const (
	diagInfo = 2 // INET_DIAG_INFO, which is a struct tcp_info

	connectedStates = 1<<unix.BPF_TCP_ESTABLISHED | 1<<unix.BPF_TCP_FIN_WAIT1 | 1<<unix.BPF_TCP_FIN_WAIT2 |
		1<<unix.BPF_TCP_CLOSE_WAIT | 1<<unix.BPF_TCP_CLOSING | 1<<unix.BPF_TCP_LAST_ACK
)

// askSockDiag returns the TCP connections of a network namespace. It needs root for another than ours.
func askSockDiag(namespace *os.File, inode uint64) (sockets []socket, err error) {
	fd, err := diagSocket(namespace, inode)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		if sockets, err = dumpFamily(sockets, fd, family); err != nil {
			return nil, err
		}
	}
	return sockets, nil
}

func diagSocket(namespace *os.File, inode uint64) (fd int, err error) {
	open := func() {
		fd, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		var own unix.Stat_t
		if unix.Stat("/proc/thread-self/ns/net", &own) == nil && own.Ino == inode {
			open()
			runtime.UnlockOSThread()
		} else if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err == nil {
			open() // The thread stays locked, so that nothing else ever runs in that namespace.
		}
	}()
	<-done
	return fd, err
}

var errDiagAnswer = errors.New("sock_diag has refused")

func dumpFamily(sockets []socket, fd int, family uint8) ([]socket, error) {
	request := diagRequest{Family: family, Protocol: unix.IPPROTO_TCP, Extensions: 1 << (diagInfo - 1), States: connectedStates}
	request.Header = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST | unix.NLM_F_DUMP}
	encoded, _ := binary.Append(nil, binary.NativeEndian, request) // It has a fixed size.
	if err := unix.Sendto(fd, encoded, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return nil, err
	}
	buffer := make([]byte, 64<<10) // The kernel sends at most half of this at a time.
	for {
		n, err := unix.Read(fd, buffer)
		if err != nil {
			return nil, err
		}
		messages, err := syscall.ParseNetlinkMessage(buffer[:n])
		if err != nil {
			return nil, err
		}
		for _, m := range messages {
			switch m.Header.Type {
			case unix.NLMSG_ERROR:
				return nil, errDiagAnswer
			case unix.NLMSG_DONE:
				if len(m.Data) >= 4 && binary.NativeEndian.Uint32(m.Data) != 0 { // as when the kernel lacks tcp_diag
					return nil, errDiagAnswer
				}
				return sockets, nil
			}
			s, err := parseDiagMessage(m.Data)
			if err != nil {
				return nil, err
			}
			sockets = append(sockets, s)
		}
	}
}

func parseDiagMessage(data []byte) (socket, error) {
	var m diagMessage
	size, err := binary.Decode(data, binary.NativeEndian, &m)
	if err != nil {
		return socket{}, err
	}
	address := func(ip [16]byte, port [2]byte) netip.AddrPort {
		a := netip.AddrFrom16(ip).Unmap()
		if m.Family == unix.AF_INET {
			a = netip.AddrFrom4([4]byte(ip[:]))
		}
		return netip.AddrPortFrom(a, binary.BigEndian.Uint16(port[:]))
	}
	s := socket{
		local: address(m.ID.Local, m.ID.LocalPort), remote: address(m.ID.Remote, m.ID.RemotePort),
		inode: uint64(m.Inode), state: m.State, unread: uint64(m.ReceiveQueue), unacknowledged: uint64(m.WriteQueue),
	}
	for rest := data[size:]; len(rest) >= unix.SizeofRtAttr; {
		length, kind := int(binary.NativeEndian.Uint16(rest)), binary.NativeEndian.Uint16(rest[2:])
		if length < unix.SizeofRtAttr || length > len(rest) {
			break
		}
		if kind == diagInfo {
			var info tcpInfo
			_, err := binary.Decode(rest[unix.SizeofRtAttr:length], binary.NativeEndian, &info)
			s.counted, s.acknowledged, s.received = err == nil, info.BytesAcked, info.BytesReceived
		}
		rest = rest[min((length+unix.RTA_ALIGNTO-1)&^(unix.RTA_ALIGNTO-1), len(rest)):]
	}
	return s, nil
}
