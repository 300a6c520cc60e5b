package conformance

import (
	"net"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/net/nettest"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// tcp returns package net, whose behaviour the suite must accept.
func tcp(t *testing.T) Network {
	if runtime.GOOS != "linux" {
		t.Skip("the suite expects the results of Linux's TCP")
	}
	return Network{Listen: net.Listen, Dial: new(net.Dialer).DialContext, Slow: testkit.InGuest()}
}

func TestSubtestNamesAreKept(t *testing.T) {
	const list = "testdata/subtests.txt"
	text, err := os.ReadFile(list)
	require.NoError(t, err)
	listed, names := strings.Fields(string(text)), subtestNames(allTests())
	for _, name := range listed {
		assert.Contains(t, names, name, "a program's Network.Differences may name this subtest, so it must stay")
	}
	for _, name := range names {
		assert.Contains(t, listed, name, "add the new subtest to %s", list)
	}
}

func TestTCP(t *testing.T) {
	for name, host := range map[string]string{"IPv4": "", "IPv6": "::1"} {
		t.Run(name, func(t *testing.T) {
			n := tcp(t)
			if host != "" && !nettest.SupportsIPv6() {
				t.Skip("this machine has no IPv6 loopback")
			}
			var opened []net.Conn
			var turn sync.Mutex
			n.Host = host
			n.Check = func(t *testing.T, c net.Conn) {
				require.IsType(t, &net.TCPConn{}, c)
				require.Equal(t, host == "", c.LocalAddr().(*net.TCPAddr).IP.To4() != nil)
				turn.Lock()
				defer turn.Unlock()
				opened = append(opened, c)
			}
			Run(t, n)
			for _, c := range opened {
				require.ErrorIs(t, c.Close(), net.ErrClosed, "Run left a connection open")
			}
		})
	}
}
