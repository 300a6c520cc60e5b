package sdp

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

func TestAPairTableUsesEphemeralPortsLastAndThenRefuses(t *testing.T) {
	var table pairTable
	wanted := addrPair{netip.MustParseAddrPort("192.0.2.1:80"), netip.MustParseAddrPort("192.0.2.2:600")}
	low, high := limits.EphemeralPorts()
	outside := userPorts - int(high-max(low, firstUserPort)) - 1
	claimed := map[addrPair]bool{}
	// Each of the last resorts costs a whole search, so most are put in directly.
	for port := int(max(low, firstUserPort)); port < int(high); port++ {
		p, _ := table.claim(addrPair{wanted.local, netip.AddrPortFrom(wanted.remote.Addr(), uint16(port))})
		claimed[p] = true
	}
	var last addrPair
	for range 1 + outside + 1 {
		last, _ = table.claim(wanted)
		claimed[last] = true
	}
	assert.Equal(t, high, last.remote.Port())
	require.Len(t, claimed, 1+userPorts)
	_, ok := table.claim(wanted)
	assert.False(t, ok)

	for p := range claimed {
		table.release(p)
	}
	assert.Empty(t, table.open)
}
