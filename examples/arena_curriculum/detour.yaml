# Smaller food, behind a wall.
!ArenaConfig
arenas:
  0: !Arena
    timeLimit: 500
    items:
      - !Item
        name: Agent
        positions: [!Vector3 {x: 20, y: 0, z: 6}]
      - !Item
        name: Wall
        positions: [!Vector3 {x: 20, y: 0, z: 18}]
        sizes: [!Vector3 {x: 14, y: 3, z: 1}]
        rotations: [0]
      - !Item
        name: GoodGoal
        positions: [!Vector3 {x: 20, y: 0, z: 30}]
        sizes: [!Vector3 {x: 2, y: 2, z: 2}]
