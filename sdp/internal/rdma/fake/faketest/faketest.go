// Package faketest has what the tests that run on package fake share: a host that
// is checked when the test ends, a peer that the test drives by hand, and an account.
package faketest

import (
	"flag"
	"fmt"
	"net/netip"
	"reflect"
	"sync/atomic"
	"testing"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
)

// RaiseParallelism lets more tests run at once than there are processors, unless the
// command line says otherwise. It is for the TestMain of a package whose tests spend
// most of their time waiting for an idle device to be closed.
func RaiseParallelism() {
	if err := flag.Set("test.parallel", "16"); err != nil {
		panic(err)
	}
}

// AddHost adds a host to the network. By the end of the test, the host must have
// closed all that it opened, and must have broken none of the fake's rules.
func AddHost(t testing.TB, network *fake.Network, options fake.Options, addrs ...netip.Addr) *fake.Host {
	host := network.AddHost(options, addrs...)
	t.Cleanup(func() {
		if err := testkit.Poll(testkit.Timeout, func() error { return CheckIdle(host) }); err != nil {
			t.Error(err)
		}
		for _, err := range host.Violations() {
			t.Error(err)
		}
	})
	return host
}

// CheckIdle returns an error if the host has anything open.
func CheckIdle(host *fake.Host) error {
	if live := host.Live(); !reflect.DeepEqual(fake.Resources{}, live) {
		return fmt.Errorf("left open on the fake device: %+v", live)
	}
	return nil
}

// An Account is a mem.Account that owes nothing to the memory limits under which
// the tests themselves run. The zero value is that of a process that is not confined,
// and holds 1 GiB until SetLimit.
type Account struct {
	confined     bool
	limit, taken atomic.Int64
}

// ConfinedAccount returns the account of a confined process. All that is taken from
// it must have been returned by the end of the test.
func ConfinedAccount(t testing.TB, limit int64) *Account {
	a := &Account{confined: true}
	a.SetLimit(limit)
	t.Cleanup(func() { testkit.Eventually(t, "the account to be empty", func() bool { return a.Taken() == 0 }) })
	return a
}

func (a *Account) Confined() bool   { return a.confined }
func (a *Account) SetLimit(n int64) { a.limit.Store(n) }
func (a *Account) Taken() int64     { return a.taken.Load() }
func (a *Account) Return(n int64)   { a.taken.Add(-n) }

func (a *Account) Limit() int64 {
	if n := a.limit.Load(); n > 0 || a.confined {
		return n
	}
	return 1 << 30
}

func (a *Account) Take(n int64) bool {
	if a.taken.Add(n) <= a.Limit() {
		return true
	}
	a.Return(n)
	return false
}
