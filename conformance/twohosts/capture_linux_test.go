package twohosts

import (
	"maps"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// The opcodes of a reliable connection's SEND packets.
const (
	sendFirst  = 0
	sendMiddle = 1
	sendLast   = 2
	sendOnly   = 4
)

const (
	midDisConn = 0x02
	midData    = 0xff

	headerLen   = 32         // SDP's base header and our extension
	udpOverhead = 8 + 12 + 4 // UDP's header, the transport header and the CRC
	proofLen    = 3 * 20     // the messages of a proof that follow the handshake
	psnMask     = 1<<24 - 1
)

// TestCapture has a boot to itself because the runner records a whole boot.
func TestCapture(t *testing.T) {
	capture := filepath.Join(t.TempDir(), "wire.pcap")
	p := boot(t, "--pcap", capture)
	var written uint64
	ran := t.Run("HTTP", func(t *testing.T) {
		// Only the connection over IPv6 has a companion.
		alone := p.b.spawn(t, withoutTCP...)
		server, client := p.spawnUnprivileged(t)
		l := server.listenHTTP(t)
		for host, client := range map[netip.Addr]*process{a4: alone, a6: client} {
			client.meet(t, server, host)
			client.postOverRDMA(t, Post{Address: l.at(host).Address, Up: mib, Down: 2 * mib})
		}
		for _, end := range []*process{alone, client, server} {
			var stats sdp.TransportStats
			testkit.Eventually(t, "the connections are closed", func() bool {
				stats = agent.Measure.Call(t, end, agent.None{}).Stats.Transports[sdp.RDMA]
				return stats.Open == 0
			})
			written += stats.BytesWritten
		}
		testkit.Eventually(t, "the last messages have gone", func() bool { return p.b.resources(t, "qp") == 0 })
	})
	require.True(t, ran)
	p.stop()

	var carried uint64
	var bulk []netip.Addr
	for f, packets := range readSends(t, capture) {
		messages := reassemble(t, packets)
		payload, ends := 0, 0
		for i, m := range messages {
			require.Equal(t, i+1, m.seq, "%v: sequence number", f)
			require.Equal(t, m.size, m.length, "%v: length of message %d", f, m.seq)
			require.Contains(t, []int{midData, midDisConn}, m.mid, "%v: id of message %d", f, m.seq)
			if m.mid == midDisConn {
				ends++
			}
			if ends > 0 {
				require.Equal(t, headerLen, m.length, "%v: message %d has bytes beyond the stream's end", f, m.seq)
			}
			payload += m.length - headerLen
		}
		// Clients close first, so a server may find the connection gone before it sends DisConn.
		switch {
		case f.source == b6 && payload >= mib:
			require.Zero(t, ends, "%v: DisConn messages, where the companion carries the end", f)
		case f.source == b4 || f.source == b6:
			require.Equal(t, 1, ends, "%v: DisConn messages", f)
		}
		if payload >= mib {
			bulk = append(bulk, f.source)
			t.Logf("from %v: %d packets, %d messages, %d bytes of stream", f.source, len(packets), len(messages), payload)
		}
		carried += uint64(payload)
	}
	require.ElementsMatch(t, []netip.Addr{a4, a6, b4, b6}, bulk)
	require.Equal(t, written+proofLen, carried, "the bytes that the programs and the proof wrote, and those in Data messages")
}

// A flow is one direction of a connection.
type flow struct {
	source netip.Addr
	destQP int
}

// A send is a packet or a whole message, with what tshark made of its SDP header.
type send struct {
	opcode, psn, size int
	mid, length, seq  int
}

// readSends returns each flow's SEND packets in order, without retransmissions.
func readSends(t *testing.T, capture string) map[flow][]send {
	args := []string{
		"-n", "-r", capture, "-d", "infiniband,infiniband_sdp", "-o", "infiniband.try_heuristic_first:FALSE",
		"-Y", "infiniband.bth.opcode <= 4 && !icmp && !icmpv6", "-T", "fields", "-E", "occurrence=f",
	}
	fields := []string{
		"ip.src", "ipv6.src", "udp.length",
		"infiniband.bth.destqp", "infiniband.bth.opcode", "infiniband.bth.psn", "infiniband.bth.padcnt",
		"infiniband_sdp.bsdh.mid", "infiniband_sdp.bsdh.len", "infiniband_sdp.bsdh.mseq",
	}
	for _, name := range fields {
		args = append(args, "-e", name)
	}
	var stderr strings.Builder
	tshark := exec.Command("tshark", args...)
	tshark.Stderr = &stderr
	out, err := tshark.Output()
	require.NoError(t, err, "tshark: %s", &stderr)

	firstPSN, seen := map[flow]int{}, map[flow]map[int]send{}
	for line := range strings.Lines(string(out)) {
		values := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		require.Len(t, values, len(fields))
		number := func(name string) int {
			n, err := strconv.ParseInt(values[slices.Index(fields, name)], 0, 64)
			require.NoError(t, err, "%s in %q", name, line)
			return int(n)
		}
		source, err := netip.ParseAddr(values[0] + values[1])
		require.NoError(t, err)
		f := flow{source, number("infiniband.bth.destqp")}
		s := send{
			opcode: number("infiniband.bth.opcode"), psn: number("infiniband.bth.psn"),
			size: number("udp.length") - udpOverhead - number("infiniband.bth.padcnt"),
		}
		if s.opcode == sendFirst || s.opcode == sendOnly {
			s.mid, s.length, s.seq = number("infiniband_sdp.bsdh.mid"), number("infiniband_sdp.bsdh.len"), number("infiniband_sdp.bsdh.mseq")
		}
		if seen[f] == nil {
			firstPSN[f], seen[f] = s.psn, map[int]send{}
		}
		seen[f][(s.psn-firstPSN[f])&psnMask] = s
	}

	flows := map[flow][]send{}
	for f, packets := range seen {
		for _, place := range slices.Sorted(maps.Keys(packets)) {
			flows[f] = append(flows[f], packets[place])
		}
	}
	return flows
}

// reassemble joins packets into messages, which tshark doesn't do.
func reassemble(t *testing.T, packets []send) (messages []send) {
	for _, p := range packets {
		if p.opcode == sendMiddle || p.opcode == sendLast {
			require.NotEmpty(t, messages, "a flow starts inside a message")
			messages[len(messages)-1].size += p.size
		} else {
			messages = append(messages, p)
		}
	}
	return messages
}
