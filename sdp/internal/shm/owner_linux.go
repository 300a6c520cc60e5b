package shm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

// From linux/inet_diag.h and linux/unix_diag.h.
const (
	tcpListen = 10

	inetRequestSize = 56
	inetAnswerSize  = 72
	inetAnswerUID   = 64

	unixRequestSize = 24
	unixAnswerSize  = 16
	unixShowName    = 0x01
	unixShowUID     = 0x40
	unixAttrName    = 0
	unixAttrUID     = 7
)

var errSquatter = errors.New("the shared-memory name is held by a user who does not own the TCP port")

// checkOwner decides whether a listener of user uid may have connections to dst. Anyone can
// bind an abstract name, so the user must be root, our own user, or the owner of the TCP
// listener on dst.
func checkOwner(uid uint32, dst netip.AddrPort, zone uint32) error {
	if uid == 0 {
		return nil
	}
	if int64(uid) == unmappedUID() {
		return fmt.Errorf("%w, or by one outside this user namespace", errSquatter)
	}
	if uid == uint32(os.Geteuid()) {
		return nil
	}
	// Ask which socket a TCP connection to dst would reach.
	request := make([]byte, inetRequestSize)
	request[0], request[1] = family(dst.Addr()), unix.IPPROTO_TCP
	binary.NativeEndian.PutUint32(request[4:], 1<<tcpListen)
	binary.BigEndian.PutUint16(request[8:], dst.Port())
	copy(request[12:], dst.Addr().AsSlice())
	binary.NativeEndian.PutUint32(request[44:], zone)
	binary.NativeEndian.PutUint64(request[48:], ^uint64(0)) // no cookie
	owns := false
	err := query(unix.NETLINK_SOCK_DIAG, unix.SOCK_DIAG_BY_FAMILY, 0, request, func(b []byte) {
		owns = len(b) >= inetAnswerSize && b[1] == tcpListen && binary.NativeEndian.Uint32(b[inetAnswerUID:]) == uid
	})
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("looking up the owner of TCP port %v: %w", dst, err)
	}
	if !owns {
		return fmt.Errorf("%w (uid %d)", errSquatter, uid)
	}
	return nil
}

// nameOwner returns the user who listens on an abstract name. It is for when a
// full backlog keeps us from connecting, and so from SO_PEERCRED.
func nameOwner(name []byte) (uint32, error) {
	request := make([]byte, unixRequestSize)
	request[0] = unix.AF_UNIX
	binary.NativeEndian.PutUint32(request[4:], 1<<tcpListen)
	binary.NativeEndian.PutUint32(request[12:], unixShowName|unixShowUID)
	var uid []byte
	err := query(unix.NETLINK_SOCK_DIAG, unix.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP, request, func(b []byte) {
		if len(b) >= unixAnswerSize && b[1] == unix.SOCK_STREAM && bytes.Equal(findAttr(b[unixAnswerSize:], unixAttrName), name) {
			uid = bytes.Clone(findAttr(b[unixAnswerSize:], unixAttrUID))
		}
	})
	if err == nil && len(uid) != 4 {
		err = errNoListener
	}
	if err != nil {
		return 0, fmt.Errorf("looking up the owner of a full shared-memory backlog: %w", err)
	}
	return binary.NativeEndian.Uint32(uid), nil
}

// unmappedUID is the number that stands for every user whom our user namespace
// doesn't map, and so identifies nobody. It is -1 if all are mapped.
var unmappedUID = sync.OnceValue(func() int64 {
	if all, _ := limits.AllUsersMapped(); all {
		return -1
	}
	return limits.Number("/proc/sys/kernel/overflowuid", 65534)
})
