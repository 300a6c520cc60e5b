// Standalone is an agent without a test binary around it, so that it can be built
// against a released version of the library.
package main

import (
	"log"

	"github.com/sdpnet/sdpnet/internal/testkit/agent"
)

func main() {
	agent.Main()
	log.Fatal("this program is for tests to start")
}
