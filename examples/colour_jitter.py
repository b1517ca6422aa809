from torchvision import transforms as T

transform = T.Compose([T.RandomResizedCrop(224), T.ColorJitter(0.4, 0.4, 0.4), T.RandomHorizontalFlip()])
