package inspect

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strconv"
	"strings"
)

// readProcNet is askSockDiag for a kernel or a caller that can't have that. It gives no byte counts.
func readProcNet(pid int) (sockets []socket, err error) {
	for _, name := range []string{"tcp", "tcp6"} {
		text, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", pid, name))
		if err != nil && (name == "tcp" || !errors.Is(err, fs.ErrNotExist)) { // IPv6 may be off.
			return nil, err
		}
		for line := range strings.Lines(string(text)) {
			if s, ok := parseProcNetLine(line); ok && connectedStates&(uint32(1)<<s.state) != 0 {
				sockets = append(sockets, s)
			}
		}
	}
	return sockets, nil
}

func parseProcNetLine(line string) (_ socket, ok bool) {
	fields := strings.Fields(line)
	if ok = len(fields) >= 10; !ok {
		return socket{}, false
	}
	number := func(text string, base, bits int) uint64 {
		n, err := strconv.ParseUint(text, base, bits)
		ok = ok && err == nil
		return n
	}
	address := func(text string) netip.AddrPort {
		host, port, _ := strings.Cut(text, ":")
		raw, _ := hex.DecodeString(host)
		for word := raw; len(word) >= 4; word = word[4:] { // The kernel prints each word as a number of the host's.
			binary.NativeEndian.PutUint32(word, binary.BigEndian.Uint32(word))
		}
		ip, _ := netip.AddrFromSlice(raw)
		return netip.AddrPortFrom(ip.Unmap(), uint16(number(port, 16, 16)))
	}
	unacknowledged, unread, _ := strings.Cut(fields[4], ":")
	s := socket{
		local: address(fields[1]), remote: address(fields[2]), state: uint8(number(fields[3], 16, 8)),
		unacknowledged: number(unacknowledged, 16, 32), unread: number(unread, 16, 32), inode: number(fields[9], 10, 64),
	}
	return s, ok
}
