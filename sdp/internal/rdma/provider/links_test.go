package provider

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheSystemKnowsItsLinks(t *testing.T) {
	loopback := netip.MustParseAddr("127.0.0.1")
	assert.True(t, System().OnLink(loopback.Next()))
	assert.False(t, System().OnLink(netip.MustParseAddr("255.255.255.254")))
	assert.Equal(t, loopback, System().Source(loopback))
}
