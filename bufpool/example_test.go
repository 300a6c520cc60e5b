package bufpool_test

import (
	"fmt"
	"log"

	"github.com/sdpnet/sdpnet/bufpool"
)

// key stands in for a memory region, so that the example runs without a device.
type key uint32

func (k key) LKey() uint32 { return uint32(k) }
func (key) Close() error   { return nil }

func Example() {
	// With a device, this registers mem in a protection domain.
	register := func([]byte) (bufpool.Registration, error) { return key(7), nil }

	budget := bufpool.NewBudget(1 << 20)
	pool := bufpool.NewPool(budget, register, 8<<10, 8)

	buf, err := pool.Get()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(len(buf.Bytes()), "bytes under key", buf.LKey())
	fmt.Println(budget.Used(), "pinned")

	pool.Put(buf)
	if err := pool.Close(); err != nil {
		log.Fatal(err)
	}
	fmt.Println(budget.Used(), "pinned")
	// Output:
	// 8192 bytes under key 7
	// 65536 pinned
	// 0 pinned
}
